// C++ owners over the C API, for the command, the checks and the tests. The core itself does not use them.
#pragma once

#include <array>
#include <memory>

#include "core/base/error.hpp"
#include "core/base/tensors.hpp"

namespace kernlet {

using Bytes = std::vector<std::byte>;

struct DestroyContext {
  void operator()(kl_context* context) const { kl_context_destroy(context); }
};
using ContextHandle = std::unique_ptr<kl_context, DestroyContext>;

inline ContextHandle create_context(const std::string& device, uint32_t multiprocessors = 0) {
  auto options = sized<kl_context_options>();
  options.device = device.c_str();
  options.multiprocessors = multiprocessors;
  kl_context* context = nullptr;
  throw_if_failed(kl_context_create(&options, &context));
  return ContextHandle(context);
}

inline std::string describe(kl_context* context, const char* topic) {
  uint64_t needed = 0;
  throw_if_failed(kl_describe(context, topic, nullptr, 0, &needed));
  std::string text(needed, '\0');
  throw_if_failed(kl_describe(context, topic, text.data(), text.size(), &needed));
  text.resize(needed - 1);
  return text;
}

// A packed tensor on the host that owns its elements.
struct HostArray {
  int32_t dtype = KL_F32;
  Shape shape;
  Bytes bytes;

  HostArray(int32_t dtype, Shape extents)
      : dtype(dtype), shape(std::move(extents)), bytes(element_count(shape) * element_bytes(dtype)) {}

  [[nodiscard]] int64_t count() const { return element_count(shape); }
  [[nodiscard]] kl_tensor tensor() const { return host_tensor(bytes.data(), dtype, shape); }
  [[nodiscard]] float at(int64_t index) const { return load_float(bytes.data(), dtype, index); }
  void set(int64_t index, float value) { store_float(bytes.data(), dtype, index, value); }
};

struct Encoding {
  std::string format = "nf4";
  int32_t block_size = 0;
  bool nested = false;
};

// A description with every part's size, and no memory yet.
inline kl_quantized describe_quantized(const kl_tensor& view, const Encoding& encoding) {
  auto q = sized<kl_quantized>();
  q.view = view;
  q.view.data = nullptr;
  q.block_size = encoding.block_size;
  q.flags = encoding.nested ? KL_QUANTIZED_NESTED : 0;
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
  HostArray result(dtype, Shape(q.view.shape, q.view.shape + q.view.rank));
  const kl_tensor y = result.tensor();
  throw_if_failed(kl_dequantize(context, &q, &y, nullptr, nullptr));
  return result;
}

// A 4-bit table format's levels: what its 16 codes decode to at scale 1.
inline HostArray levels_of(const std::string& format_name) {
  HostQuantized codes(describe_quantized(host_tensor(nullptr, KL_F32, {16}), {.format = format_name}));
  for (int i = 0; i < 8; ++i) codes.parts[KL_PART_CODES][i] = static_cast<std::byte>(2 * i << 4 | (2 * i + 1));
  store_float(codes.parts[KL_PART_SCALES].data(), KL_F32, 0, 1);
  return dequantize_on_host(create_context("cpu").get(), codes.view(), KL_F32);
}

}  // namespace kernlet
