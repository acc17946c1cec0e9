#include "core/check/encodings.hpp"

#include <cmath>
#include <cstring>
#include <numeric>

namespace kernlet::check {
namespace {

constexpr int32_t kWhole = KL_BLOCK_WHOLE;

void shuffle_columns(HostQuantized& q, Random& random) {
  Bytes& part = q.parts[KL_PART_COLUMN_ORDER];
  if (part.empty()) return;
  std::vector<int32_t> order(part.size() / sizeof(int32_t));
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = 1; i < std::ssize(order); ++i) std::swap(order[i], order[random.below(i + 1)]);
  std::memcpy(part.data(), order.data(), part.size());
}

// For a format whose codes are whole blocks. Keeps the random ones whose largest magnitude is near 0.1.
void fill_with_ordinary_blocks(kl_context* cpu, HostQuantized& q, const Encoding& encoding, Random& random) {
  constexpr int64_t kCandidates = 1024;
  const int64_t length = q.description.block_size;
  const HostQuantized candidates = random_bytes({kCandidates, length}, encoding, random);
  const HostArray decoded = dequantize_on_host(cpu, candidates.view(), KL_F32);
  std::vector<int64_t> kept;
  for (int64_t block = 0; block < kCandidates; ++block) {
    u32 largest = 0;
    for (int64_t i = 0; i < length; ++i) largest = std::max(largest, magnitude_bits(decoded.at(block * length + i)));
    if (largest > bits_of(0.01F) && largest < bits_of(1)) kept.push_back(block);
  }
  if (kept.empty()) fail(KL_INTERNAL, "no random block of {} decodes to ordinary numbers", encoding.format);
  const Bytes& from = candidates.parts[KL_PART_CODES];
  const int64_t block_bytes = std::ssize(from) / kCandidates;
  Bytes& to = q.parts[KL_PART_CODES];
  for (auto at = to.begin(); at != to.end(); at += block_bytes) {
    std::copy_n(from.begin() + kept[random.below(std::ssize(kept))] * block_bytes, block_bytes, at);
  }
}

}  // namespace

bool can_encode(const Encoding& encoding) { return !encoding.reordered && format_named(encoding.format).has_encoder; }
bool can_search(const Encoding& encoding) { return !encoding.reordered && format_named(encoding.format).has_search; }

std::vector<Encoding> usual_encodings() {
  const Encoding others[] = {
      {.format = "nf4", .nested = true},
      {.format = "fp4", .nested = true},
      {.format = "map8", .block_size = 256},
      {.format = "int4_grouped", .block_size = 32, .zero_points = true},
      {.format = "int4_grouped", .block_size = kWhole},
      {.format = "int4_grouped", .zero_points = true, .reordered = true},
      {.format = "int8_grouped", .zero_points = true},
      {.format = "int8_grouped", .reordered = true},
      {.format = "fp8_e4m3", .block_size = 128, .block_rows = 128},
      {.format = "fp8_e4m3", .block_size = kWhole, .block_rows = kWhole},
      {.format = "fp8_e5m2", .block_size = 128, .block_rows = 128},
      {.format = "fp8_e5m2", .block_size = kWhole, .block_rows = kWhole},
      {.format = "int3_grouped", .zero_points = true},
  };
  std::vector<Encoding> encodings;
  for (const FormatInfo& format : every_format()) {
    encodings.push_back({format.name});
    std::ranges::copy_if(others, std::back_inserter(encodings),
                         [&](const auto& other) { return other.format == format.name; });
  }
  return encodings;
}

std::vector<Encoding> awkward_encodings() {
  std::vector<Encoding> encodings = usual_encodings();
  encodings.insert(encodings.end(),
                   {
                       {.format = "fp4", .block_size = 4096},
                       {.format = "map8", .block_size = 32},
                       {.format = "int4_grouped", .block_size = 32},
                       {.format = "int8_grouped", .block_size = 96},
                       {.format = "int4_grouped", .block_size = 96, .zero_points = true, .scale_dtype = KL_BF16},
                       {.format = "int8_grouped", .block_size = kWhole, .zero_points = true, .scale_dtype = KL_F32},
                       {.format = "fp8_e4m3", .block_size = 128},
                       {.format = "fp8_e5m2", .block_size = 96, .block_rows = 7},
                       {.format = "mxfp8", .block_size = 128, .block_rows = 128},
                       {.format = "nvfp4", .block_rows = 50},
                       {.format = "int3_grouped", .block_size = 32, .reordered = true},
                       {.format = "int2_grouped", .block_size = 64, .zero_points = true, .reordered = true},
                   });
  return encodings;
}

HostQuantized sample_weights(kl_context* cpu, const HostArray& values, const Encoding& encoding, Random& random) {
  HostQuantized q(describe_quantized(values.tensor(), encoding));
  Encoding in_order = encoding;
  in_order.reordered = false;
  // The search of a grid is too slow for large weights.
  if (!can_encode(in_order) || encoding.format.starts_with("iq3")) {
    fill_with_ordinary_blocks(cpu, q, encoding, random);
    return q;
  }
  HostQuantized encoded = quantize_on_host(cpu, values.tensor(), in_order);
  std::swap(encoded.parts[KL_PART_COLUMN_ORDER], q.parts[KL_PART_COLUMN_ORDER]);
  q.parts = std::move(encoded.parts);
  shuffle_columns(q, random);
  return q;
}

HostQuantized random_bytes(const Shape& shape, const Encoding& encoding, Random& random) {
  HostQuantized q(describe_quantized(host_tensor(nullptr, KL_F32, shape), encoding));
  for (Bytes& part : q.parts) std::ranges::generate(part, [&] { return static_cast<std::byte>(random.next()); });
  shuffle_columns(q, random);
  return q;
}

}  // namespace kernlet::check
