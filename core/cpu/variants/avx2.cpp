#if defined(__x86_64__)
#include "core/cpu/variants/prelude.hpp"

KL_BEGIN_TARGET("avx2,fma,f16c,bmi,bmi2,lzcnt,popcnt")
#include "core/cpu/variants/bodies.hpp"
#include "core/cpu/vector/avx2.hpp"
KL_END_TARGET

namespace kernlet::cpu {

constexpr Variant kAvx2Variant = variant_of<Avx2Vectors, InstructionSet::kAvx2>("avx2");

}  // namespace kernlet::cpu
#endif
