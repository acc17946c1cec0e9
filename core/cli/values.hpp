// The values of options. Each function throws if the text is not one.
#pragma once

#include "core/cli/commands.hpp"

namespace kernlet::cli {

// Such as "41x128x128".
Shape parse_shape(const std::string& text);
Shape parse_matrix_shape(const std::string& text);

// Sets the block's size and rows.
void parse_block(const std::string& text, Encoding& encoding);

double parse_real(const std::string& text);
double parse_bound(const std::string& text);

// Such as "4.5GB" or "700MiB".
int64_t parse_size(const std::string& text);
double parse_bits_per_weight(const std::string& text);

// "8", or "16x8" for the sparse operand's and the dense one's. The second also takes "f16", "bf16", "f32" and "f64".
SparseTypes parse_bits(const std::string& text);
SparseTypes parse_sparse_types(const std::string& text);

// "START:STOP", of which either may be left out.
std::pair<int64_t, std::optional<int64_t>> parse_range(const std::string& text);

}  // namespace kernlet::cli
