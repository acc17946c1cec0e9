#include "core/cpu/vector/scalar.hpp"

#include "core/cpu/matmul/panel_kernel.hpp"

namespace kernlet::cpu {

void matmul_scalar(const Job& job) { matmul_by_panels(job, PanelKernel<ScalarVectors>::multiply_rows); }

}  // namespace kernlet::cpu
