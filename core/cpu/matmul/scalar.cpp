#include "core/cpu/vector/scalar.hpp"

#include "core/cpu/matmul/panel_kernel.hpp"

namespace kernlet::cpu {

void matmul_scalar(const Job& job) {
  with_format(job.quantized(1).format,
              [&]<class Format>(Format) { matmul_by_panels(job, PanelKernel<ScalarVectors, Format>::multiply_rows); });
}

}  // namespace kernlet::cpu
