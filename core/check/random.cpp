#include "core/check/random.hpp"

namespace kernlet::check {

HostArray Random::normals(int32_t dtype, const Shape& shape, float deviation) {
  HostArray array(dtype, shape);
  for (int64_t i = 0, count = array.count(); i < count; ++i) array.set(i, deviation * normal());
  return array;
}

}  // namespace kernlet::check
