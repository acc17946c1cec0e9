// The values of options. Each function throws if the text is not one.
#pragma once

#include "core/base/client.hpp"

namespace kernlet::cli {

// Such as "41x128x128".
Shape parse_shape(const std::string& text);
Shape parse_matrix_shape(const std::string& text);

// Sets the block's size and rows.
void parse_block(const std::string& text, Encoding& encoding);

double parse_real(const std::string& text);
double parse_bound(const std::string& text);

// "START:STOP", of which either may be left out.
std::pair<int64_t, std::optional<int64_t>> parse_range(const std::string& text);

}  // namespace kernlet::cli
