// A quantized tensor as kernels see it: a matrix, with its leading axes merged into rows.
#pragma once

#include "core/formats/numbers.hpp"

namespace kernlet {

// The C API's KL_PART_, KL_QUANTIZED_ and KL_BLOCK_ values.
enum Part : u8 { kCodes, kScales, kScaleScales, kScaleTable, kScaleOffset, kTable, kZeros, kColumnOrder, kPartCount };
enum Flag : u8 { kNested = 1, kZeroPoints = 2, kReordered = 4, kEveryFlag = 7 };
constexpr int kWhole = -1;
constexpr int kDenseFormat = 0;

// Plain values are in the place of the codes, with their type in `scale_dtype` and their rows `blocks_per_row` apart.
struct Weights {
  void* parts[kPartCount];
  i64 rows;
  i64 columns;
  i64 count;  // rows * columns.
  // A block is the values that share a scale.
  i64 block_rows;
  i64 block_columns;
  i64 blocks_per_row;
  int block_shift;  // log2 of block_columns, where that is a power of two.
  int format;
  int scale_dtype;
  u8 flags;
  bool one_scale;  // The block is the whole tensor, of which this may be a piece.

  template <class T>
  [[nodiscard]] KL_PORTABLE T* part(Part role) const {
    return static_cast<T*>(parts[role]);
  }
  [[nodiscard]] KL_PORTABLE bool has(Flag flag) const { return (flags & flag) != 0; }
  [[nodiscard]] KL_PORTABLE i64 index_of(i64 row, i64 column) const { return row * columns + column; }
  // The number of blocks, for formats whose blocks run over the flattened tensor.
  [[nodiscard]] KL_PORTABLE i64 flat_blocks() const { return (count + block_columns - 1) >> block_shift; }
};

// How a format uses one part of a tensor.
struct PartLayout {
  i64 bytes = 0;
  int alignment = 1;
  bool shared = false;  // Every piece of the tensor needs all of it.
};

// Takes a checked kl_quantized, which this folder cannot name.
template <class Quantized>
Weights weights_of(const Quantized& q) {
  Weights w{};
  for (int role = 0; role < kPartCount; ++role) w.parts[role] = q.parts[role].data;
  w.rows = 1;
  for (int axis = 0; axis + 1 < q.view.rank; ++axis) w.rows *= q.view.shape[axis];
  w.columns = q.view.rank > 0 ? q.view.shape[q.view.rank - 1] : 1;
  w.count = w.rows * w.columns;
  w.one_scale = q.block_rows == kWhole;
  w.block_rows = greater<i64>(w.one_scale ? w.rows : q.block_rows, 1);
  w.block_columns = greater<i64>(q.block_size == kWhole ? w.columns : q.block_size, 1);
  w.blocks_per_row = divide_up(w.columns, w.block_columns);
  while (i64{1} << w.block_shift < w.block_columns) ++w.block_shift;
  w.format = q.format;
  w.scale_dtype = q.scale_dtype;
  w.flags = static_cast<u8>(q.flags);
  if (w.format == kDenseFormat) {
    w.parts[kCodes] = q.view.data;
    w.scale_dtype = q.view.dtype;
    w.blocks_per_row = q.view.strides[0];
  }
  return w;
}

}  // namespace kernlet
