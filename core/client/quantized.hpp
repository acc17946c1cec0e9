// Quantized tensors in host memory, and the C API's calls on them.
#pragma once

#include <array>

#include "core/base/text.hpp"
#include "core/client/context.hpp"
#include "core/client/host_array.hpp"

namespace kernlet {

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
    if (format == "nvfp4") {
      if (block_rows > 0) details.push_back(formatted("a global scale for {} rows", block_rows));
    } else if (block_rows == KL_BLOCK_WHOLE) {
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

// What kl_quantized_init takes.
inline kl_quantized quantized_choices(const kl_tensor& view, const Encoding& encoding) {
  auto q = sized<kl_quantized>();
  q.view = view;
  q.view.data = nullptr;
  q.block_size = encoding.block_size;
  q.block_rows = encoding.block_rows;
  q.scale_dtype = encoding.scale_dtype;
  q.flags = (encoding.nested ? KL_QUANTIZED_NESTED : 0) | (encoding.zero_points ? KL_QUANTIZED_ZERO_POINTS : 0) |
            (encoding.reordered ? KL_QUANTIZED_REORDERED : 0);
  return q;
}

// A description with every part's size, and no memory yet.
inline kl_quantized describe_quantized(const kl_tensor& view, const Encoding& encoding) {
  kl_quantized q = quantized_choices(view, encoding);
  kl::check(kl_quantized_init(&q, encoding.format.c_str()));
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

inline HostQuantized quantize_on_host(kl_context* context, const kl_tensor& x, const Encoding& encoding,
                                      const kl_quantize_options* options = nullptr) {
  HostQuantized result(describe_quantized(x, encoding));
  const kl_quantized q = result.view();
  kl::check(kl_quantize(context, &x, &q, options, nullptr));
  return result;
}

// `importance` is empty, or has a row for each matrix of x.
inline HostQuantized search_on_host(kl_context* context, const kl_tensor& x, const Encoding& encoding,
                                    std::span<const float> importance = {}) {
  auto options = sized<kl_quantize_options>();
  options.flags = KL_QUANTIZE_SEARCH;
  if (!importance.empty()) {
    Shape shape = extents_of(x);
    if (shape.size() > 1) shape.erase(shape.end() - 2);
    options.importance = host_tensor(const_cast<float*>(importance.data()), KL_F32, shape);
  }
  return quantize_on_host(context, x, encoding, &options);
}

inline HostArray dequantize_on_host(kl_context* context, const kl_quantized& q, int32_t dtype) {
  HostArray result(dtype, extents_of(q.view));
  const kl_tensor y = result.tensor();
  kl::check(kl_dequantize(context, &q, &y, nullptr, nullptr));
  return result;
}

inline HostArray multiply_on_host(kl_context* context, const HostArray& input, const kl_quantized& w, int32_t dtype,
                                  const kl_call* call = nullptr) {
  HostArray result(dtype, {input.shape[0], w.view.shape[0]});
  const kl_tensor x = input.tensor();
  const kl_tensor y = result.tensor();
  kl::check(kl_matmul(context, &x, &w, &y, nullptr, call));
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
