// The compressor's calls on host memory.
#pragma once

#include "core/client/host_array.hpp"

namespace kernlet {

inline kl_compress_options compress_options(double bound, uint32_t flags = 0, std::optional<double> fill = {}) {
  auto options = sized<kl_compress_options>();
  options.flags = flags | (fill ? KL_COMPRESS_FILL : 0);
  options.bound = bound;
  options.fill = fill.value_or(0);
  return options;
}

inline kl_tensor byte_tensor(std::span<const std::byte> bytes) {
  return host_tensor(bytes.data(), KL_U8, {std::ssize(bytes)});
}

inline int64_t worst_size(const kl_tensor& x) {
  uint64_t bytes = 0;
  kl::check(kl_compress_worst_size(&x, nullptr, &bytes));
  return static_cast<int64_t>(bytes);
}

// Gives the part of `room` that the stream takes.
inline std::span<std::byte> compress_into(kl_context* context, const kl_tensor& x, const kl_compress_options& options,
                                          std::span<std::byte> room, const kl_call* call = nullptr) {
  int64_t size = 0;
  const kl_tensor packed = byte_tensor(room);
  const kl_tensor sizes = host_tensor(&size, KL_I64, {1});
  kl::check(kl_compress(context, 1, &x, &packed, &sizes, &options, call));
  return room.first(size);
}

inline Bytes compress_on_host(kl_context* context, const kl_tensor& x, const kl_compress_options& options,
                              const kl_call* call = nullptr) {
  Bytes room(worst_size(x));
  const auto stream = compress_into(context, x, options, room, call);
  return {stream.begin(), stream.end()};
}

inline kl_compressed_info describe_compressed(std::span<const std::byte> stream) {
  auto info = sized<kl_compressed_info>();
  kl::check(kl_compressed_describe(stream.data(), stream.size(), &info));
  return info;
}

// All of the stream, or with a `start` as much as y holds.
inline kl_status decompress_into(kl_context* context, const kl_tensor& packed, const kl_tensor& y,
                                 std::optional<int64_t> start = {}, const kl_call* call = nullptr) {
  auto options = sized<kl_decompress_options>();
  options.starts = start ? &*start : nullptr;
  return kl_decompress(context, 1, &packed, &y, &options, call);
}

inline HostArray decompress_on_host(kl_context* context, std::span<const std::byte> stream,
                                    const kl_call* call = nullptr) {
  const kl_tensor view = describe_compressed(stream).view;
  HostArray result(view.dtype, extents_of(view));
  kl::check(decompress_into(context, byte_tensor(stream), result.tensor(), {}, call));
  return result;
}

}  // namespace kernlet
