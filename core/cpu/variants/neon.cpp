#if defined(__aarch64__)
#include "core/cpu/vector/neon.hpp"

#include "core/cpu/variants/bodies.hpp"

namespace kernlet::cpu {

constexpr Variant kNeonVariant = variant_of<NeonVectors, InstructionSet::kNeon>("neon");
constexpr Variant kNeonDotVariant = variant_of<NeonVectors, InstructionSet::kNeonDot, NeonDotVectors>("neon_dot");

}  // namespace kernlet::cpu
#endif
