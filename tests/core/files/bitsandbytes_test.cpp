// Against bitsandbytes' own output.
#include "core/files/bitsandbytes.hpp"

#include <cmath>

#include "tests/support/support.hpp"

namespace kernlet::test {
namespace {

struct Goldens {
  std::string path = golden("cases_4bit");
  files::TensorFile file = files::open_tensor_file(path);
  std::map<std::string, files::QuantizedEntry> entries = files::find_quantized(file);
  ContextHandle context = cpu_context();

  // Without load_quantized's check that the scales are finite.
  [[nodiscard]] HostQuantized load(const std::string& name) const {
    const files::QuantizedEntry& entry = entries.at(name + ".weight");
    if (!name.starts_with("special")) return files::load_quantized(file, entry);
    HostQuantized q(describe_quantized(host_tensor(nullptr, entry.dtype, entry.shape), entry.encoding));
    std::ranges::copy(file.tensors.at(entry.name).bytes, q.parts[KL_PART_CODES].begin());
    std::ranges::copy(file.tensors.at(entry.name + ".absmax").bytes, q.parts[KL_PART_SCALES].begin());
    return q;
  }

  [[nodiscard]] HostQuantized encode_again(const std::string& name) const {
    const HostArray input = load_array(path, "input." + name.substr(0, name.find("_nf4")));
    return quantize_on_host(context.get(), input.tensor(), entries.at(name + ".weight").encoding);
  }
};

}  // namespace

TEST_CASE_METHOD(Goldens, "every NF4 case decodes bit for bit") {
  int cases = 0;
  for (const auto& [key, entry] : entries) {
    const std::string name = key.substr(0, key.find('.'));
    if (entry.encoding.format != "nf4") continue;
    const HostArray wanted = load_array(path, name.substr(0, name.find("_storebf16")) + ".dequant");
    const HostArray got = dequantize_on_host(context.get(), load(name).view(), entry.dtype);
    int64_t different = 0;
    for (int64_t i = 0; i < wanted.count(); ++i) {
      if (bits_of(got.at(i)) != bits_of(wanted.at(i)) && !(std::isnan(got.at(i)) && std::isnan(wanted.at(i)))) {
        ++different;
      }
    }
    INFO(name);
    CHECK(got.shape == wanted.shape);
    CHECK(different == 0);
    ++cases;
  }
  CHECK(cases == 17);
}

TEST_CASE_METHOD(Goldens, "plain encodings have bitsandbytes' bytes") {
  for (const char* name : {"main_bf16_nf4_b64_plain", "main_bf16_nf4_b128_plain", "main_f16_nf4_b64_plain",
                           "main_f16_nf4_b128_plain", "odd_bf16_nf4_b64_plain", "ties_f32_nf4_b64_plain"}) {
    INFO(name);
    CHECK_NOTHROW(check::expect_same_parts(encode_again(name), load(name)));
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
  const HostArray decoded = dequantize_on_host(context.get(), encode_again("zero_bf16_nf4_b64_nested").view(), KL_F32);
  for (int64_t i = 128; i < 256; ++i) CHECK(decoded.at(i) == 0);
}

TEST_CASE_METHOD(Goldens, "a layer gives what bitsandbytes' gives") {
  const HostArray input = load_array(path, "input.x_bf16");
  for (const std::string name : {"main_bf16_nf4_b64_plain", "main_bf16_nf4_b64_nested"}) {
    const HostArray wanted = load_array(path, name + ".y");
    const HostArray output(KL_BF16, wanted.shape);
    const HostQuantized weights = load(name);
    const kl_tensor x = input.tensor();
    const kl_tensor y = output.tensor();
    const kl_quantized w = weights.view();
    REQUIRE(kl_matmul(context.get(), &x, &w, &y, nullptr, nullptr) == KL_OK);
    CHECK(check::relative_error(y, wanted.tensor()) < 1e-2);
  }
}

TEST_CASE_METHOD(Goldens, "a damaged quantized tensor is refused by name") {
  const std::string name = "odd_bf16_nf4_b64_nested.weight";
  const std::string state_key = name + ".quant_state.bitsandbytes__nf4";
  const auto load_changed = [&](const std::function<void(files::TensorFile&)>& change) {
    files::TensorFile changed = file;
    change(changed);
    return files::load_quantized(changed, files::find_quantized(changed).at(name));
  };
  CHECK_THROWS_WITH(load_changed([&](auto& f) { f.tensors.erase(name + ".absmax"); }),
                    has("lacks its part") && has(name + ".absmax"));
  CHECK_THROWS_WITH(load_changed([&](auto& f) { f.tensors[name + ".nested_absmax"].type = "I32"; }),
                    has("bytes of I32"));
  CHECK_THROWS_WITH(load_changed([&](auto& f) {
                      f.tensors[name + ".quant_map"] = f.tensors["odd_bf16_fp4_b64_plain.weight.quant_map"];
                    }),
                    has("is not the table of nf4"));

  const auto stored = file.tensors.at(state_key).bytes;
  const std::array<std::string, 3> edits[] = {{"[37, 67]", "[37, 670000000]", "needs 12395000000 bytes"},
                                              {"[37, 67]", "[-37, 67]", "lacks a valid shape"},
                                              {"\"blocksize\": 64", "\"blocksize\": 0", "lacks a valid blocksize"},
                                              {"\"blocksize\": 64", "\"blocksize\": 65", "block_size is 65"},
                                              {"bfloat16", "int8", "lacks a valid dtype"},
                                              {"256", "128", "nested_blocksize"},
                                              {"nested_offset", "other", "lacks a valid nested_offset"},
                                              {"}", "", "not valid JSON"}};
  for (const auto& [from, to, message] : edits) {
    std::string state(reinterpret_cast<const char*>(stored.data()), stored.size());
    state.replace(state.find(from), from.size(), to);
    CHECK_THROWS_WITH(load_changed([&](auto& f) { f.tensors[state_key].bytes = std::as_bytes(std::span(state)); }),
                      has(message));
  }
  CHECK_THROWS_WITH(files::load_quantized(file, entries.at("special_f32_nf4_b64_plain.weight")),
                    has("NaN or infinite"));
  CHECK_THROWS_WITH(files::load_quantized(file, entries.at("odd_bf16_fp4_b64_plain.weight")),
                    has("\"fp4\"; expected nf4"));
}

}  // namespace kernlet::test
