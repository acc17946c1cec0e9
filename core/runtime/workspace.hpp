// Finds one call's device memory, and the cut that fits it: in the caller's scratch, or else within the limit.
#pragma once

#include "core/runtime/memory_pool.hpp"
#include "core/runtime/planner.hpp"

namespace kernlet {

class Workspace {
 public:
  enum class Use : uint8_t {
    kScratch,    // For one step.
    kTemporary,  // For the rest of the call.
    kStaging     // For one step, and never in the caller's scratch.
  };

  struct Room {
    Piece first;
    kl_buffer memory = {};
    MemoryPool::Lease lease = {};
    Allocation in_graph = {};
  };

  // If `measuring`, it cuts nothing, gives no memory, and adds up what was asked for.
  Workspace(Device& device, MemoryPool& pool, const kl_call& settings, bool measuring);

  // Cuts until `cost` of the first piece fits. Throws, with a size that would do, if the smallest piece does not.
  // `most_scratch` is the step's.
  Room fit(const Axes& axes, const Cost& cost, Use use, int64_t most_scratch = 0);

  // The most of the caller's scratch that has been in use.
  [[nodiscard]] uint64_t used_scratch() const { return scratch_peak_; }

 private:
  Room in_scratch(const Piece& first, int64_t bytes, Use use);
  Room in_pool(const Axes& axes, const Cost& cost, int64_t budget, Use use);
  [[noreturn]] void refuse_limit(int64_t bytes) const;

  Device& device_;
  MemoryPool& pool_;
  const kl_call& settings_;
  bool measuring_;
  int64_t scratch_used_;  // Its misalignment, and temporaries.
  int64_t scratch_peak_ = 0;
  int64_t leased_bytes_ = 0;  // In temporaries.
};

}  // namespace kernlet
