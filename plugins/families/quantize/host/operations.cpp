#include "plugins/families/quantize/host/operations.hpp"

namespace kernlet::plugin {

Operations quantize_operations() {
  Operations all = encoding_operations();
  std::ranges::copy(decoding_operations(), std::back_inserter(all));
  return all;
}

}  // namespace kernlet::plugin
