// The CPU kernels. docs/plugins.md gives each operation's operands.
#pragma once

#include "core/cpu/backend.hpp"
#include "core/formats/weights.hpp"

namespace kernlet::cpu {

struct Variant;

struct Job {
  const kl_job& job;
  uint32_t threads;
  const Variant* variant;  // Null for a reference.

  [[nodiscard]] const kl_tensor& tensor(int index) const { return *static_cast<const kl_tensor*>(job.operands[index]); }
  [[nodiscard]] const kl_quantized& quantized(int index) const {
    return *static_cast<const kl_quantized*>(job.operands[index]);
  }

  [[nodiscard]] kl_product_options options() const {
    return job.options != nullptr ? *static_cast<const kl_product_options*>(job.options) : kl_product_options{};
  }

  [[nodiscard]] const kl_stream_options& stream_options() const {
    return *static_cast<const kl_stream_options*>(job.options);
  }

  [[nodiscard]] const kl_sparse_piece& sparse_piece() const {
    return *static_cast<const kl_sparse_piece*>(job.options);
  }

  // Keeps the fault with the lowest index, whichever thread comes first.
  void report(int32_t cause, int64_t index) const;
};

// The plain references.
void set_table_reference(const Job& job);
void find_largest_reference(const Job& job);
void sum_scales_reference(const Job& job);
void nest_scales_reference(const Job& job);
void matmul_reference(const Job& job);
void find_outliers_reference(const Job& job);
void add_outliers_reference(const Job& job);
void find_bound_reference(const Job& job);
void finish_stream_reference(const Job& job);
void spmm_reference(const Job& job);
void sddmm_reference(const Job& job);
void sparse_softmax_reference(const Job& job);

// These share out the work, and leave its inner loops to the job's variant. Without one, the first three are
// references.
void quantize_by_blocks(const Job& job);
void quantize_inputs_by_blocks(const Job& job);
void dequantize_by_rows(const Job& job);
uint64_t matmul_scratch(const Job& job);
void matmul_by_tiles(const Job& job);
uint64_t compress_scratch(const Job& job);
void summarize_by_chunks(const Job& job);
void compress_by_chunks(const Job& job);
void decompress_by_chunks(const Job& job);
uint64_t spmm_scratch(const Job& job);
void spmm_by_slabs(const Job& job);
void sddmm_by_groups(const Job& job);
void optimize_by_blocks(const Job& job);

}  // namespace kernlet::cpu
