// An operand as the CPU and the kernels read it: four axes, and a type that is known only at run time.
#pragma once

#include "core/formats/formats.hpp"
#include "plugins/kernels/strided.hpp"

// For a path that is seldom taken. On a GPU it stays out of line, which keeps the usual path compact.
#ifdef __CUDACC__
#define KL_RARE __host__ __device__ __noinline__ inline
#else
#define KL_RARE inline
#endif

namespace kernlet::kernels {

// A type is one of the C API's dtypes, or the number of a cache's format.
constexpr int kI32 = 0x12000;
constexpr int kI64 = 0x14000;
constexpr int kU8 = 0x10801;
constexpr int kU16 = 0x11001;

constexpr int kQuad = 4;  // The neighbouring values that a thread moves at once.

// Calls `visit` with the cache format of that number, if it is one of blocks.
template <class Visitor>
KL_PORTABLE void with_block_format(int type, const Visitor& visit) {
  if (type == gguf::Q80::kId) visit(gguf::Q80{});
  if (type == gguf::Q40::kId) visit(gguf::Q40{});
  if (type == gguf::Q41::kId) visit(gguf::Q41{});
  if (type == gguf::Q50::kId) visit(gguf::Q50{});
  if (type == gguf::Q51::kId) visit(gguf::Q51{});
  if (type == gguf::Iq4Nl::kId) visit(gguf::Iq4Nl{});
}

// 0 for a type of single values.
KL_PORTABLE int block_bytes_of(int type) {
  int bytes = 0;
  with_block_format(type, [&]<class Format>(Format) { bytes = Format::kBlockBytes; });
  return bytes;
}

KL_RARE float load_value(const u8* row, i64 stride, int type, u32 column) {
  const u8* at = row + column * stride;
  if (is_float_dtype(type)) return load_float(at, type, 0);
  if (type == kI32) return static_cast<float>(*reinterpret_cast<const int*>(at));
  if (type == kU16) return *reinterpret_cast<const u16*>(at);
  if (type == kU8) return *at;
  if (type == Fp8E4m3::kId) return E4m3::decode(*at);
  float value = 0;
  with_block_format(type, [&]<class Format>(Format) {
    const Levels levels = gguf::iq4_levels();
    const auto run = Format::unpack(row + column / kRunLength * Format::kBlockBytes, 0);
    value = run.at(levels.of, static_cast<int>(column % kRunLength));
  });
  return value;
}

// An integer is truncated and saturates, and NaN gives 0.
KL_RARE void store_value(u8* at, int type, float value) {
  const auto within = [&](float lowest, float highest) {
    return magnitude_bits(value) > kInfinityBits ? 0 : greater(lesser(value, highest), lowest);
  };
  if (is_float_dtype(type)) store_float(at, type, 0, value);
  if (type == kI32) *reinterpret_cast<int*>(at) = static_cast<int>(within(-0x1p31F, 0x1.fffffep30F));
  if (type == kU16) *reinterpret_cast<u16*>(at) = static_cast<u16>(within(0, 0xFFFF));
  if (type == kU8) *at = static_cast<u8>(within(0, 0xFF));
  if (type == Fp8E4m3::kId) *at = magnitude_bits(value) > kInfinityBits ? 0x7F : static_cast<u8>(E4m3::encode(value));
}

// What lies along the last axis.
struct Row {
  u8* data;
  i64 stride;
  int type;
  bool in_quads;

  [[nodiscard]] KL_PORTABLE float operator[](u32 column) const {
    const u8* at = data + column * stride;
    return is_float_dtype(type) ? load_float(at, type, 0) : load_value(data, stride, type, column);
  }
  KL_PORTABLE void set(u32 column, float value) const {
    if (is_float_dtype(type)) return store_float(data + column * stride, type, 0, value);
    store_value(data + column * stride, type, value);
  }
  [[nodiscard]] KL_PORTABLE i64 index(u32 column = 0) const {
    const u8* at = data + column * stride;
    return type == kI64 ? *reinterpret_cast<const i64*>(at) : *reinterpret_cast<const int*>(at);
  }
};

// The first three coordinates of a value.
struct Place {
  u32 outer;
  u32 middle;
  u32 inner;
};

struct Array {
  u8* data;
  i64 strides[kAxes];  // In bytes. An axis that is broadcast has 0.
  int type;            // 0 if the operand is absent.
  bool in_quads;       // It is floats, and each row is whole, packed and aligned quads.

  [[nodiscard]] KL_PORTABLE bool exists() const { return type != 0; }
  [[nodiscard]] KL_PORTABLE Row operator[](const Place& at) const {
    return {data + at.outer * strides[0] + at.middle * strides[1] + at.inner * strides[2], strides[kLastAxis], type,
            in_quads};
  }
};

// The shape of a piece of the work. Its rows are fewer than 2^31.
struct Extent {
  u32 rows;
  u32 middle;
  u32 inner;
  u32 length;

  [[nodiscard]] KL_PORTABLE Place place_of(u32 row) const {
    if (rows == inner) return {0, 0, row};
    const u32 matrix = row / inner;
    return {matrix / middle, matrix % middle, row - matrix * inner};
  }
  [[nodiscard]] KL_PORTABLE u32 quads() const { return divide_up<u32>(length, kQuad); }
};

}  // namespace kernlet::kernels
