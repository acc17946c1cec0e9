// The CPU kernels. docs/plugins.md gives each operation's operands.
#pragma once

#include "core/cpu/backend.hpp"
#include "core/formats/weights.hpp"

namespace kernlet::cpu {

struct Job {
  const kl_job& job;
  uint32_t threads;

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
void quantize_reference(const Job& job);
void set_table_reference(const Job& job);
void find_largest_reference(const Job& job);
void sum_scales_reference(const Job& job);
void nest_scales_reference(const Job& job);
void dequantize_reference(const Job& job);
void matmul_reference(const Job& job);
void find_outliers_reference(const Job& job);
void quantize_inputs_reference(const Job& job);
void add_outliers_reference(const Job& job);
void find_bound_reference(const Job& job);
void finish_stream_reference(const Job& job);
void spmm_reference(const Job& job);
void sddmm_reference(const Job& job);
void sparse_softmax_reference(const Job& job);
void optimize_reference(const Job& job);

// One body, on each vector layer.
uint64_t matmul_panels_scratch(const Job& job);
void matmul_scalar(const Job& job);
void matmul_avx2(const Job& job);
uint64_t compress_scratch(const Job& job);
void summarize_reference(const Job& job);
void summarize_avx2(const Job& job);
void compress_reference(const Job& job);
void compress_avx2(const Job& job);
void decompress_reference(const Job& job);
void decompress_avx2(const Job& job);

}  // namespace kernlet::cpu
