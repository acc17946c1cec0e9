#include "core/cpu/vector/scalar.hpp"

#include "core/cpu/variants/bodies.hpp"

namespace kernlet::cpu {

constexpr Variant kScalarVariant = variant_of<ScalarVectors, InstructionSet::kScalar>("scalar");

}  // namespace kernlet::cpu
