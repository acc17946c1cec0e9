// What the API takes and refuses for each format, and layouts that docs/reference/formats.md promises.
#include <cstring>
#include <fstream>
#include <map>
#include <regex>

#include "core/check/encodings.hpp"
#include "tests/support/support.hpp"

namespace kernlet::test {
namespace {

std::vector<uint64_t> part_sizes(const Shape& shape, const Encoding& encoding) {
  std::vector<uint64_t> sizes;
  for (const kl_buffer& part : describe_quantized(host_tensor(nullptr, KL_F32, shape), encoding).parts) {
    if (part.bytes > 0) sizes.push_back(part.bytes);
  }
  return sizes;
}

HostArray row_of(const std::vector<float>& values) {
  HostArray row(KL_F32, {1, std::ssize(values)});
  std::memcpy(row.bytes.data(), values.data(), row.bytes.size());
  return row;
}

}  // namespace

TEST_CASE("each format's name has its constant's number") {
  std::map<std::string, int> constants;
  std::ifstream header(KERNLET_TEST_FILES "/../../core/include/kernlet/quantize.h");
  const std::regex constant(R"(^ *KL_FORMAT_(\w+) = (\d+))");
  for (std::string line; std::getline(header, line);) {
    if (std::smatch found; std::regex_search(line, found, constant))
      constants[lower_case(found[1].str())] = std::stoi(found[2]);
  }
  std::map<std::string, int> formats = {{"dense", KL_FORMAT_DENSE}};
  for (const FormatInfo& format : every_format()) {
    formats[format.name] = format.id;
    CHECK(describe_quantized(host_tensor(nullptr, KL_F32, {0}), {format.name}).format == format.id);
  }
  CHECK(formats == constants);
}

TEST_CASE("the list of formats gives the documented alignments, scales and GGUF types") {
  const std::tuple<const char*, int, int, const char*> cases[] = {
      {"nf4", 1, 4, ""},   {"int8", 1, 4, ""},     {"int4_grouped", 1, 2, ""}, {"fp8_e4m3", 1, 4, ""},
      {"mxfp4", 1, 1, ""}, {"q4_0", 2, 0, "Q4_0"}, {"q6_k", 2, 0, "Q6_K"},     {"mxfp4_gguf", 1, 0, "MXFP4"}};
  for (const auto& [name, code_alignment, scale_bytes, gguf_name] : cases) {
    INFO(name);
    const FormatInfo& format = format_named(name);
    CHECK(format.code_alignment == code_alignment);
    CHECK(format.scale_bytes == scale_bytes);
    CHECK((format.gguf ? format.gguf->name : "") == gguf_name);
  }
}

TEST_CASE("parts have the documented sizes") {
  using Sizes = std::vector<uint64_t>;
  CHECK(part_sizes({3, 100}, {"map8", 256}) == Sizes{300, 8, 1024});
  CHECK(part_sizes({2, 3, 100}, {"int8"}) == Sizes{600, 24});
  CHECK(part_sizes({3, 130}, {.format = "int4_grouped", .zero_points = true, .reordered = true}) ==
        Sizes{240, 12, 6, 520});
  CHECK(part_sizes({3, 130}, {.format = "int8_grouped", .block_size = KL_BLOCK_WHOLE, .scale_dtype = KL_F32}) ==
        Sizes{390, 12});
  CHECK(part_sizes({129, 257}, {.format = "fp8_e4m3", .block_size = 128, .block_rows = 128}) == Sizes{33153, 24});
  CHECK(part_sizes({129, 257}, {.format = "fp8_e5m2", .block_rows = KL_BLOCK_WHOLE}) == Sizes{33153, 4});
  CHECK(part_sizes({3, 64}, {"mxfp4"}) == Sizes{96, 6});
}

TEST_CASE("a choice that the format lacks is refused by name") {
  const std::tuple<Shape, Encoding, const char*> cases[] = {
      {{2, 48}, {"q4_0"}, "q4_0 needs rows of a multiple of 32 values"},
      {{8, 32}, {"q6_k"}, "multiple of 256"},
      {{}, {"mxfp4"}, "multiple of 32"},
      {{2, 64}, {"q8_0", 64}, "block_size is 64; q8_0 takes only 32"},
      {{2, 64}, {"int8", 32}, "int8 takes only whole rows"},
      {{2, 64}, {"int4_grouped", 48}, "a multiple of 32, or a whole row"},
      {{2, 64}, {"int4_grouped", -2}, "block_size is -2"},
      {{2, 64}, {"map8", 64, true}, "has nested scales, which map8 does not offer"},
      {{2, 64}, {.format = "int8_grouped", .scale_dtype = KL_U8}, "scale_dtype is u8"},
      {{2, 64}, {.format = "fp8_e4m3", .scale_dtype = KL_F16}, "sets scale_dtype"},
      {{2, 64}, {.format = "fp8_e4m3", .block_size = 32, .block_rows = KL_BLOCK_WHOLE}, "block_rows is -1"},
      {{2, 100, 64}, {.format = "fp8_e4m3", .block_rows = 128}, "would lie in two of its matrices"},
      {{1, 256}, {"iq2_s"}, "iq2_s can be decoded, but has no encoder"},
      {{1, 64}, {.format = "int4_grouped", .reordered = true}, "can be decoded but not encoded"}};
  for (const auto& [shape, encoding, message] : cases) {
    CHECK_THROWS_WITH(quantize_on_host(cpu_context().get(), HostArray(KL_F32, shape).tensor(), encoding), has(message));
  }
}

TEST_CASE("grouped int4 packs a run in the documented order") {
  std::vector<float> values(32);
  for (int column = 0; column < 32; ++column) values[column] = static_cast<float>(column % 16 - 3);
  const HostQuantized q =
      quantize_on_host(cpu_context().get(), row_of(values).tensor(), {.format = "int4_grouped", .zero_points = true});
  const uint32_t words[] = {0x91918080, 0xB3B3A2A2, 0xD5D5C4C4, 0xF7F7E6E6};
  CHECK_NOTHROW(check::expect_same_bytes("the codes", q.parts[KL_PART_CODES], std::as_bytes(std::span(words))));
  CHECK(load_float(q.parts[KL_PART_SCALES].data(), KL_F16, 0) == 1);
  CHECK(q.parts[KL_PART_ZEROS] == Bytes{std::byte{3}});
}

TEST_CASE("MXFP4 follows the standard at its extremes") {
  std::vector<float> values(32);
  std::ranges::copy(std::array{-60.0F, 4.0F, 20.0F, 28.0F, -1.0F, 2.0F}, values.begin());
  const kl::Context cpu = cpu_context();
  HostQuantized q = quantize_on_host(cpu.get(), row_of(values).tensor(), {"mxfp4"});
  CHECK(q.parts[KL_PART_SCALES][0] == std::byte{130});
  const uint8_t codes[] = {0x1F, 0x64, 0x08};
  CHECK(std::memcmp(q.parts[KL_PART_CODES].data(), codes, sizeof(codes)) == 0);
  q.parts[KL_PART_SCALES][0] = std::byte{0};
  CHECK(dequantize_on_host(cpu.get(), q.view(), KL_F32).at(1) == 0x1p-128F);
  q.parts[KL_PART_SCALES][0] = std::byte{255};
  CHECK_FALSE(is_finite(dequantize_on_host(cpu.get(), q.view(), KL_F32).at(31)));
}

TEST_CASE("every encoder keeps zeros, constants and the largest values that it takes") {
  const kl::Context cpu = cpu_context();
  for (const Encoding& encoding : check::awkward_encodings()) {
    if (!check::can_encode(encoding)) continue;
    // The MX formats saturate, and a symmetric group's largest value is half a step from a code.
    const std::map<std::string, double> coarse = {
        {"mxfp4", 0.25}, {"mxfp8", 0.125}, {"int2_grouped", 1 / 2.99}, {"int3_grouped", 1 / 6.99}};
    const double allowed = coarse.contains(encoding.format) ? coarse.at(encoding.format) : 0.07;
    for (const float value : {0.0F, 0.001F, -3.0F, 65504.0F, -65504.0F}) {
      INFO(formatted("{} of {}", encoding.text(), value));
      const HostArray row = row_of(std::vector(256, value));
      const HostArray back =
          dequantize_on_host(cpu.get(), quantize_on_host(cpu.get(), row.tensor(), encoding).view(), KL_F32);
      // IQ3's grids have no point of four large levels, and a scale that could decode beyond f16 is not taken.
      const double of_grid = std::abs(value) == 65504 ? 0.42 : 0.18;
      CHECK(check::relative_error(back.tensor(), row.tensor()) <=
            (encoding.format.starts_with("iq3") ? of_grid : allowed));
    }
  }
}

TEST_CASE("gather names a bad argument") {
  const kl::Context cpu = cpu_context();
  const HostQuantized weights(describe_quantized(host_tensor(nullptr, KL_F32, {4, 32}), {"q8_0"}));
  const HostArray output(KL_F32, {2, 1, 32});
  const int32_t rows[] = {3, 4};
  const auto gather = [&](int32_t dtype, const Shape& shape, int64_t table_rows = 4) {
    kl_quantized q = weights.view();
    q.view.shape[0] = table_rows;
    const kl_tensor indices = host_tensor(rows, dtype, shape);
    const kl_tensor y = output.tensor();
    return outcome(kl_gather(cpu.get(), &q, &indices, &y, nullptr, nullptr));
  };
  CHECK_THAT(gather(KL_I32, {2, 1}), has("bad data: kl_gather: element 1 of the indices is out of range"));
  CHECK_THAT(gather(KL_U8, {2, 1}), has("indices.dtype is u8; expected i32 or i64"));
  CHECK_THAT(gather(KL_I32, {2}), has("y has shape [2, 1, 32]; expected [2, 32]"));
  CHECK_THAT(gather(KL_I32, {2, 1}, 0), has("q has no rows"));
}

}  // namespace kernlet::test
