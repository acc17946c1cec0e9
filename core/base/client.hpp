// C++ owners over the C API, for the command, the checks and the tests. The core itself does not use them.
#pragma once

#include <array>
#include <memory>

#include "core/base/error.hpp"
#include "core/base/tensors.hpp"
#include "core/base/text.hpp"

namespace kernlet {

using Bytes = std::vector<std::byte>;

struct DestroyContext {
  void operator()(kl_context* context) const { kl_context_destroy(context); }
};
using ContextHandle = std::unique_ptr<kl_context, DestroyContext>;

// kl_context_options. Empty means the default.
struct ContextChoice {
  std::string device = {};
  std::string memory_limit = {};
  std::string plugin = {};
  std::string plugin_path = {};
  uint32_t multiprocessors = 0;
};

inline ContextHandle create_context(const ContextChoice& choice) {
  auto options = sized<kl_context_options>();
  options.device = choice.device.c_str();
  options.memory_limit = choice.memory_limit.c_str();
  options.plugin = choice.plugin.c_str();
  options.plugin_path = choice.plugin_path.c_str();
  options.multiprocessors = choice.multiprocessors;
  kl_context* context = nullptr;
  throw_if_failed(kl_context_create(&options, &context));
  return ContextHandle(context);
}

// For reference results, so the user's memory limit does not apply.
inline ContextHandle cpu_context() { return create_context({.device = "cpu", .memory_limit = "100%"}); }

// `ask` takes a buffer, its capacity and where to put the size needed. The text may grow between the two calls.
template <class Ask>
std::string text_from(const Ask& ask) {
  uint64_t needed = 0;
  throw_if_failed(ask(nullptr, 0, &needed));
  std::string text(2 * needed, '\0');
  throw_if_failed(ask(text.data(), text.size(), &needed));
  text.resize(needed - 1);
  return text;
}

inline std::string describe(kl_context* context, const char* topic) {
  return text_from([&](char* json, uint64_t capacity, uint64_t* needed) {
    return kl_describe(context, topic, json, capacity, needed);
  });
}

inline kl_memory_info memory_of(kl_context* context) {
  auto info = sized<kl_memory_info>();
  throw_if_failed(kl_memory_query(context, &info));
  return info;
}

// A packed tensor on the host that owns its elements.
struct HostArray {
  int32_t dtype = KL_F32;
  Shape shape;
  Bytes bytes;

  HostArray(int32_t dtype, Shape extents)
      : dtype(dtype), shape(std::move(extents)), bytes(packed_bytes(dtype, shape)) {}

  [[nodiscard]] int64_t count() const { return element_count(shape); }
  [[nodiscard]] kl_tensor tensor() const { return host_tensor(bytes.data(), dtype, shape); }
  [[nodiscard]] float at(int64_t index) const { return load_float(bytes.data(), dtype, index); }
  void set(int64_t index, float value) { store_float(bytes.data(), dtype, index, value); }
};

// The choices of a kl_quantized. Zero means the default.
struct Encoding {
  std::string format = "nf4";
  int32_t block_size = 0;
  bool nested = false;
  int32_t block_rows = 0;
  bool zero_points = false;
  bool reordered = false;
  int32_t scale_dtype = 0;

  // Such as "nf4 (blocks of 64, nested)". Defaults are left out.
  [[nodiscard]] std::string text() const {
    std::vector<std::string> details;
    if (block_rows == KL_BLOCK_WHOLE) {
      details.emplace_back("one scale");
    } else if (block_size == KL_BLOCK_WHOLE) {
      details.push_back(block_rows > 1 ? formatted("blocks of {} rows", block_rows) : "by rows");
    } else if (block_size != 0) {
      details.push_back(formatted("blocks of {}{}", block_rows > 1 ? formatted("{}x", block_rows) : "", block_size));
    }
    if (nested) details.emplace_back("nested");
    if (zero_points) details.emplace_back("zero points");
    if (reordered) details.emplace_back("reordered");
    if (scale_dtype != 0 && scale_dtype != KL_F16) details.push_back(dtype_name(scale_dtype) + " scales");
    return details.empty() ? format : formatted("{} ({})", format, join(details, ", "));
  }
};

// A description with every part's size, and no memory yet.
inline kl_quantized describe_quantized(const kl_tensor& view, const Encoding& encoding) {
  auto q = sized<kl_quantized>();
  q.view = view;
  q.view.data = nullptr;
  q.block_size = encoding.block_size;
  q.block_rows = encoding.block_rows;
  q.scale_dtype = encoding.scale_dtype;
  q.flags = (encoding.nested ? KL_QUANTIZED_NESTED : 0) | (encoding.zero_points ? KL_QUANTIZED_ZERO_POINTS : 0) |
            (encoding.reordered ? KL_QUANTIZED_REORDERED : 0);
  throw_if_failed(kl_quantized_init(&q, encoding.format.c_str()));
  return q;
}

// A quantized tensor on the host that owns its parts.
struct HostQuantized {
  kl_quantized description;
  std::array<Bytes, KL_MAX_PARTS> parts;

  explicit HostQuantized(const kl_quantized& layout) : description(layout) {
    for (int role = 0; role < KL_MAX_PARTS; ++role) parts[role].resize(layout.parts[role].bytes);
  }

  [[nodiscard]] kl_quantized view() const {
    kl_quantized q = description;
    for (int role = 0; role < KL_MAX_PARTS; ++role) q.parts[role].data = const_cast<std::byte*>(parts[role].data());
    return q;
  }
};

inline uint64_t stored_bytes(const kl_quantized& q) {
  uint64_t bytes = 0;
  for (const kl_buffer& part : q.parts) bytes += part.bytes;
  return bytes;
}

inline HostQuantized quantize_on_host(kl_context* context, const kl_tensor& x, const Encoding& encoding) {
  HostQuantized result(describe_quantized(x, encoding));
  const kl_quantized q = result.view();
  throw_if_failed(kl_quantize(context, &x, &q, nullptr, nullptr));
  return result;
}

inline HostArray dequantize_on_host(kl_context* context, const kl_quantized& q, int32_t dtype) {
  HostArray result(dtype, extents_of(q.view));
  const kl_tensor y = result.tensor();
  throw_if_failed(kl_dequantize(context, &q, &y, nullptr, nullptr));
  return result;
}

inline HostArray multiply_on_host(kl_context* context, const HostArray& input, const kl_quantized& w, int32_t dtype,
                                  const kl_call* call = nullptr) {
  HostArray result(dtype, {input.shape[0], w.view.shape[0]});
  const kl_tensor x = input.tensor();
  const kl_tensor y = result.tensor();
  throw_if_failed(kl_matmul(context, &x, &w, &y, nullptr, call));
  return result;
}

// A 4-bit table format's levels: what its 16 codes decode to at scale 1.
inline HostArray levels_of(const std::string& format_name) {
  HostQuantized codes(describe_quantized(host_tensor(nullptr, KL_F32, {16}), {.format = format_name}));
  for (int i = 0; i < 8; ++i) codes.parts[KL_PART_CODES][i] = static_cast<std::byte>(2 * i << 4 | (2 * i + 1));
  store_float(codes.parts[KL_PART_SCALES].data(), KL_F32, 0, 1);
  return dequantize_on_host(cpu_context().get(), codes.view(), KL_F32);
}

}  // namespace kernlet
