// Against bitsandbytes' own output.
#include <cmath>

#include "tests/support/checkpoints.hpp"

namespace kernlet::test {
namespace {

struct Goldens {
  files::Checkpoint four{golden("bitsandbytes/cases_4bit.safetensors")};
  files::Checkpoint eight{golden("bitsandbytes/cases_8bit.safetensors")};
  kl::Context context = cpu_context();

  [[nodiscard]] HostArray array(const std::string& key) const {
    return array_of((four.file.find(key) != nullptr ? four : eight).file.tensors.at(key));
  }

  [[nodiscard]] HostQuantized load(const std::string& name) const {
    const files::Checkpoint& checkpoint = name.starts_with("int8") ? eight : four;
    const files::LoadedQuantized loaded = checkpoint.load(checkpoint.find(name + ".weight"));
    HostQuantized q(loaded.view);
    for (int role = 0; role < KL_MAX_PARTS; ++role) {
      std::copy_n(static_cast<const std::byte*>(loaded.view.parts[role].data), q.parts[role].size(),
                  q.parts[role].begin());
    }
    return q;
  }

  [[nodiscard]] HostQuantized encode_again(const std::string& name) const {
    const Encoding& encoding = four.find(name + ".weight").encoding;
    return quantize_on_host(context.get(), array("input." + name.substr(0, name.find("_" + encoding.format))).tensor(),
                            encoding);
  }
};

// Its GPU's reciprocal is approximate, so a value on a boundary may take the next code.
int64_t bytes_that_differ(const Bytes& ours, const Bytes& theirs) {
  REQUIRE(ours.size() == theirs.size());
  int64_t count = 0;
  for (size_t i = 0; i < ours.size(); ++i) count += ours[i] != theirs[i] ? 1 : 0;
  return count;
}

}  // namespace

TEST_CASE_METHOD(Goldens, "every 4-bit case decodes bit for bit") {
  int cases = 0;
  for (const auto& [key, entry] : four.entries) {
    if (!entry.is_quantized()) continue;
    INFO(key);
    const HostArray wanted = array(key.substr(0, std::min(key.find('.'), key.find("_storebf16"))) + ".dequant");
    CHECK(entry.shape == wanted.shape);
    CHECK_NOTHROW(check::expect_same_values(decoded(four, key), wanted));
    ++cases;
  }
  CHECK(cases == 33);
}

TEST_CASE_METHOD(Goldens, "plain encodings have bitsandbytes' bytes") {
  for (const char* name :
       {"main_bf16_nf4_b64_plain", "main_bf16_nf4_b128_plain", "main_f16_nf4_b64_plain", "main_f16_nf4_b128_plain",
        "odd_bf16_nf4_b64_plain", "ties_f32_nf4_b64_plain", "ties_f32_fp4_b64_plain", "zero_f16_fp4_b64_plain"}) {
    INFO(name);
    CHECK_NOTHROW(check::expect_same_parts(encode_again(name), load(name)));
  }
  for (const char* name : {"main_bf16_fp4_b64_plain", "main_f16_fp4_b128_plain", "odd_bf16_fp4_b64_plain"}) {
    INFO(name);
    CHECK((encode_again(name).parts[KL_PART_SCALES] == load(name).parts[KL_PART_SCALES]));
    CHECK(bytes_that_differ(encode_again(name).parts[KL_PART_CODES], load(name).parts[KL_PART_CODES]) <= 4);
  }
}

TEST_CASE_METHOD(Goldens, "nested encodings differ only by the rounding of the mean") {
  for (const char* name : {"main_bf16_nf4_b64_nested", "main_f16_nf4_b128_nested", "odd_bf16_nf4_b64_nested"}) {
    INFO(name);
    const HostQuantized ours = encode_again(name);
    const HostQuantized theirs = load(name);
    for (const int role : {KL_PART_CODES, KL_PART_SCALES, KL_PART_SCALE_TABLE}) {
      CHECK((ours.parts[role] == theirs.parts[role]));
    }
    CHECK(check::relative_error(dequantize_on_host(context.get(), ours.view(), KL_F32).tensor(),
                                dequantize_on_host(context.get(), theirs.view(), KL_F32).tensor()) < 1e-6);
  }
}

TEST_CASE_METHOD(Goldens, "a block of zeros decodes to zero, nested too") {
  const HostArray values = dequantize_on_host(context.get(), encode_again("zero_bf16_nf4_b64_nested").view(), KL_F32);
  for (int64_t i = 128; i < 256; ++i) CHECK(values.at(i) == 0);
}

TEST_CASE_METHOD(Goldens, "blockwise 8-bit decodes bit for bit, and encodes alike") {
  for (const char* type : {"bf16", "f16", "f32"}) {
    for (const int32_t block : {256, 4096}) {
      const std::string name = formatted("blockwise_{}_b{}", type, block);
      INFO(name);
      const HostArray input = array(formatted("input.blockwise_{}", type));
      HostQuantized q = quantize_on_host(context.get(), input.tensor(), {"map8", block});
      CHECK((q.parts[KL_PART_TABLE] == array("map.signed").bytes));
      CHECK((q.parts[KL_PART_SCALES] == array(name + ".absmax").bytes));
      const Bytes ours = std::exchange(q.parts[KL_PART_CODES], array(name + ".q").bytes);
      const HostArray table = array("map.signed");
      for (int64_t i = 0; i < input.count(); ++i) {
        const std::byte theirs = q.parts[KL_PART_CODES][i];
        if (ours[i] == theirs) continue;
        const double boundary = (table.at(std::to_integer<int>(ours[i])) + table.at(std::to_integer<int>(theirs))) / 2;
        const double normalized = input.at(i) / array(name + ".absmax").at(i / block);
        CHECK(std::abs(normalized / boundary - 1) < 0x1p-22);
      }
      CHECK_NOTHROW(check::expect_same_values(dequantize_on_host(context.get(), q.view(), input.dtype),
                                              array(name + ".dequant")));
    }
  }
}

TEST_CASE_METHOD(Goldens, "row-wise int8 decodes bit for bit, and encodes alike") {
  for (const std::string name : {"int8_bf16", "int8_f16"}) {
    INFO(name);
    CHECK_NOTHROW(check::expect_same_values(decoded(eight, name + ".weight"), array(name + ".dequant")));
    CHECK_NOTHROW(check::expect_same_parts(quantize_on_host(context.get(), array("input." + name).tensor(), {"int8"}),
                                           load(name)));
  }
}

TEST_CASE_METHOD(Goldens, "a layer gives what bitsandbytes' gives") {
  for (const std::string name : {"main_bf16_nf4_b64_plain", "main_bf16_nf4_b64_nested", "main_bf16_fp4_b64_nested"}) {
    const HostArray output = multiply_on_host(context.get(), array("input.x_bf16"), load(name).view(), KL_BF16);
    CHECK(check::relative_error(output.tensor(), array(name + ".y").tensor()) < 1e-2);
  }
}

TEST_CASE_METHOD(Goldens, "LLM.int8 gives what bitsandbytes' gives") {
  const HostArray input = array("input.x_f16");
  for (const std::string name : {"int8_bf16", "int8_f16"}) {
    const HostQuantized weights = load(name);
    const HostArray wanted = array(name + ".y_threshold6");
    const auto error_with = [&](float threshold) {
      const HostArray output(KL_F16, wanted.shape);
      const kl_tensor x = input.tensor();
      const kl_quantized w = weights.view();
      const kl_tensor y = output.tensor();
      auto options = sized<kl_matmul_options>();
      options.x_format = KL_FORMAT_INT8;
      options.outlier_threshold = threshold;
      kl::check(kl_matmul(context.get(), &x, &w, &y, &options, nullptr));
      return check::relative_error(y, wanted.tensor());
    };
    CHECK(error_with(6) < 6e-4);
    CHECK(error_with(0) > 3e-3);
  }
}

TEST_CASE_METHOD(Goldens, "a damaged quantized tensor is refused by name") {
  const std::string name = "odd_bf16_nf4_b64_nested.weight";
  const std::string state_key = name + ".quant_state.bitsandbytes__nf4";
  const auto load_changed = [&](const std::function<void(files::TensorFile&)>& change) {
    files::TensorFile changed = four.file;
    change(changed);
    return decoded(files::Checkpoint(changed, {}), name);
  };
  CHECK_THROWS_WITH(load_changed([&](auto& f) { f.tensors.erase(name + ".absmax"); }),
                    has("lacks its part") && has(name + ".absmax"));
  CHECK_THROWS_WITH(load_changed([&](auto& f) { f.tensors.at(name + ".nested_absmax").type = "I32"; }),
                    has("bytes of I32"));
  CHECK_THROWS_WITH(load_changed([&](auto& f) {
                      f.tensors.at(name + ".quant_map") = f.tensors.at("odd_bf16_fp4_b64_plain.weight.quant_map");
                    }),
                    has("is not the table of nf4"));

  const auto text = four.file.tensors.at(state_key).bytes;
  const std::array<std::string, 3> edits[] = {{"[37, 67]", "[37, 670000000]", "needs 12395000000 bytes"},
                                              {"[37, 67]", "[-37, 67]", "lacks a valid shape"},
                                              {"\"blocksize\": 64", "\"blocksize\": 0", "lacks a valid blocksize"},
                                              {"\"blocksize\": 64", "\"blocksize\": 65", "block_size is 65"},
                                              {"bfloat16", "int8", "lacks a valid dtype"},
                                              {"256", "128", "nested_blocksize"},
                                              {"nested_offset", "other", "lacks a valid nested_offset"},
                                              {"}", "", "not valid JSON"}};
  for (const auto& [from, to, message] : edits) {
    const std::string state = replaced({reinterpret_cast<const char*>(text.data()), text.size()}, from, to);
    CHECK_THROWS_WITH(load_changed([&](auto& f) { f.tensors.at(state_key).bytes = std::as_bytes(std::span(state)); }),
                      has(message));
  }

  files::TensorFile tiled = eight.file;
  const std::byte turing{2};
  tiled.tensors.at("int8_f16.weight_format").bytes = {&turing, 1};
  CHECK_THROWS_WITH(decoded(files::Checkpoint(tiled, {}), "int8_f16.weight"), has("old tiled layouts"));
}

}  // namespace kernlet::test
