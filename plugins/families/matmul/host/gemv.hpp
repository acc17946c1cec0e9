// Describes a launch of matmul_gemv, for a plain product or a fused one.
#pragma once

#include <optional>

#include "plugins/families/matmul/host/gemv_schedule.hpp"

namespace kernlet::plugin {

// The weights of a matrix with `rows` rows of each expert in the product, as its slabs' upper half. Nothing if the
// kernel cannot read them.
std::optional<kernels::GemvMatrix> gemv_matrix_of(const Weights& w, i64 rows, i64 experts);

// The slabs' lower half starts at `first_row` of each expert of `from`. False if the layouts differ.
bool set_lower_half(const kernels::GemvMatrix& from, i64 first_row, u32 row_step, kernels::GemvMatrix& matrix);

// Sets what the kernel reads of x, and how its tokens make items. `rows` are those of y. `a` has its gate and its slots
// already.
void set_gemv_input(const MatmulKernel& kernel, const void* x, int dtype, i64 stride, i64 columns, i64 rows,
                    kernels::GemvArguments& a);

// `part` is the whole problem or a batch of it, and its weights suit the kernel.
kernels::GemvArguments gemv_arguments(const MatmulKernel& kernel, const MatmulProblem& problem,
                                      const kernels::MatmulArguments& part);

void launch_gemv(Backend& backend, const Job& job, uint32_t index, const StreamSchedule& schedule, bool use_pdl,
                 kernels::GemvArguments& a);

}  // namespace kernlet::plugin
