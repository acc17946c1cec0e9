#if defined(__x86_64__)
#include "core/cpu/vector/avx2.hpp"

#include "core/cpu/matmul/panels.hpp"

KL_BEGIN_AVX2
#include "core/cpu/matmul/panel_kernel.hpp"
KL_END_AVX2

namespace kernlet::cpu {

void matmul_avx2(const Job& job) { matmul_by_panels(job, PanelKernel<Avx2Vectors>::multiply_rows); }

}  // namespace kernlet::cpu
#endif
