#if defined(__x86_64__)
#include "core/cpu/variants/prelude.hpp"

KL_BEGIN_TARGET("avx2,fma,f16c,bmi,bmi2,lzcnt,popcnt,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#include "core/cpu/variants/bodies.hpp"
#include "core/cpu/vector/avx512.hpp"
KL_END_TARGET

namespace kernlet::cpu {

constexpr Variant kAvx512Variant = variant_of<Avx512Vectors, InstructionSet::kAvx512>("avx512");

}  // namespace kernlet::cpu
#endif
