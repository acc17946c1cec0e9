#include "core/cli/values.hpp"

#include <cmath>

#include "core/base/settings.hpp"

namespace kernlet::cli {

Shape parse_shape(const std::string& text) {
  Shape shape;
  for (const std::string& extent : split(text, 'x')) shape.push_back(parse_number<int64_t>(extent).value_or(-1));
  if (std::ssize(shape) != std::ranges::count(text, 'x') + 1 || shape.size() > KL_MAX_RANK || !checked_size(shape, 8)) {
    fail(KL_INVALID, "\"{}\" is not a shape of at most {} axes, such as 41x128x128", text, +KL_MAX_RANK);
  }
  return shape;
}

Shape parse_matrix_shape(const std::string& text) {
  Shape shape;
  for (const std::string& extent : split(text, 'x')) shape.push_back(parse_number<int32_t>(extent).value_or(0));
  if (shape.size() != 2 || shape[0] <= 0 || shape[1] <= 0)
    fail(KL_INVALID, "\"{}\" is not NxK, such as 4096x14336", text);
  return shape;
}

void parse_block(const std::string& text, Encoding& encoding) {
  if (text == "row" || text == "tensor") {
    encoding.block_size = KL_BLOCK_WHOLE;
    encoding.block_rows = text == "tensor" ? KL_BLOCK_WHOLE : 0;
    return;
  }
  const size_t cross = text.find('x');
  const bool has_rows = cross != std::string::npos;
  encoding.block_rows = has_rows ? parse_number<int32_t>(text.substr(0, cross)).value_or(0) : 0;
  encoding.block_size = parse_number<int32_t>(has_rows ? text.substr(cross + 1) : text).value_or(0);
  if (encoding.block_size <= 0 || (has_rows && encoding.block_rows <= 0)) {
    fail(KL_INVALID, "\"{}\" is not a count, row, tensor, or ROWSxCOLUMNS", text);
  }
}

double parse_real(const std::string& text) {
  const auto number = parse_number<double>(text);
  if (!number) fail(KL_INVALID, "\"{}\" is not a number", text);
  return *number;
}

double parse_bound(const std::string& text) {
  const double bound = parse_real(text);
  if (!std::isfinite(bound) || bound < 0)
    fail(KL_INVALID, "the bound is {}; expected a finite number that is not negative", text);
  return bound;
}

int64_t parse_size(const std::string& text) {
  try {
    if (const int64_t bytes = parse_memory_limit("it", text).bytes; bytes > 0) return bytes;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): its message offers a percentage.
  }
  fail(KL_INVALID, "\"{}\" is not a size above zero, such as 4.5GB or 700MiB", text);
}

double parse_bits_per_weight(const std::string& text) {
  const double bits = parse_real(text);
  if (!(bits > 0 && bits <= 32)) fail(KL_INVALID, "it is {}; expected more than 0 bits, and at most 32", text);
  return bits;
}

std::pair<int64_t, std::optional<int64_t>> parse_range(const std::string& text) {
  const size_t colon = text.find(':');
  const std::string stop_text = colon != std::string::npos ? text.substr(colon + 1) : "?";
  const int64_t start = colon == 0 ? 0 : parse_number<int64_t>(text.substr(0, colon)).value_or(-1);
  const int64_t stop = stop_text.empty() ? INT64_MAX : parse_number<int64_t>(stop_text).value_or(-1);
  if (start < 0 || stop < start)
    fail(KL_INVALID, "\"{}\" is not START:STOP with 0 <= START <= STOP, such as 1000:2000", text);
  return {start, stop_text.empty() ? std::nullopt : std::optional(stop)};
}

SparseTypes parse_bits(const std::string& text) {
  const size_t cross = text.find('x');
  const int32_t sparse = parse_number<int32_t>(text.substr(0, cross)).value_or(0);
  const int32_t dense = cross == std::string::npos ? sparse : parse_number<int32_t>(text.substr(cross + 1)).value_or(0);
  if (std::min(sparse, dense) < 2 || std::max(sparse, dense) > 16)
    fail(KL_INVALID, "it is \"{}\"; expected 2 to 16 bits, for both operands or as in 16x8", printable(text));
  return {0, sparse, dense};
}

SparseTypes parse_sparse_types(const std::string& text) {
  for (const int32_t dtype : {KL_F16, KL_BF16, KL_F32, KL_F64}) {
    if (text == dtype_name(dtype)) return {dtype};
  }
  return parse_bits(text);
}

}  // namespace kernlet::cli
