// What the CPU's kernels share. Each operation's file in a family's folder defines its kernels_of.
#pragma once

#include "core/base/operation.hpp"
#include "core/cpu/backend.hpp"
#include "core/formats/weights.hpp"

namespace kernlet::cpu {

struct Variant;

struct Job : JobView {
  Job(const kl_job& job, uint32_t threads, const Variant* variant) : JobView(job), threads(threads), variant(variant) {}

  void report(int32_t cause, int64_t index) const { keep_first_fault(*call().report, cause, index); }

  uint32_t threads;
  const Variant* variant;  // Null for a reference.
};

// The kernels of one operation. With none, the CPU does not offer it.
struct Kernels {
  void (*reference)(const Job&) = nullptr;
  // Shares out the work, and leaves its inner loops to the job's variant. Without a reference, the scalar one is that.
  void (*on_variant)(const Job&) = nullptr;
  uint64_t (*scratch)(const Job&) = nullptr;  // On a variant.
  bool has_scalar_variant = true;
};

// Every declared operation needs one, or the core does not link.
template <class Operation>
Kernels kernels_of();

}  // namespace kernlet::cpu
