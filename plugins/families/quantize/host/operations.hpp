// The two halves of the quantize family's table.
#pragma once

#include "plugins/families/quantize/host/kernels.hpp"
#include "plugins/host/operations.hpp"

namespace kernlet::plugin {

Operations encoding_operations();
Operations decoding_operations();

}  // namespace kernlet::plugin
