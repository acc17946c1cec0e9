// The products in f32. loops.hpp gives the layouts.
#include "core/cpu/matmul/batch.hpp"
#include "core/cpu/quantize/nibble_order.hpp"
#include "core/formats/formats.hpp"

namespace kernlet::cpu {
namespace {

float* floats_from(const Batch& batch, i64 token) {
  return reinterpret_cast<float*>(batch.memory) + token * Batch::padded(batch.op.columns, false);
}

int length_from(i64 first, i64 end, int most) { return static_cast<int>(lesser<i64>(end - first, most)); }

// Few tokens, in any format: a few rows are decoded into the L1 cache.

void pack_line(const Batch& batch, int token) {
  float* line = floats_from(batch, token);
  batch.op.load_input(batch.first + token, 0, batch.op.columns, line);
  std::fill(line + batch.op.columns, floats_from(batch, token + 1), 0.0F);
}

void multiply_lines(const Batch& batch, i64 first_row, int rows, ThreadBuffers& buffers) {
  const MatmulOperands& op = batch.op;
  for (int row = 0; row < rows; row += kLineRows) {
    float sums[kMostFewTokens][kLineRows] = {};
    for (i64 column = 0; column < op.columns; column += kLineLength) {
      const int length = length_from(column, op.columns, kLineLength);
      for (i64 r = 0; r < kLineRows; ++r) {
        float* line = buffers.panel + r * kLineLength;
        if (row + r < rows) op.w.decode(op.first_weight_row() + first_row + row + r, column, length, line);
        std::fill(line + (row + r < rows ? length : 0), line + round_up(length, kRunLength), 0.0F);
      }
      batch.variant.floats.multiply_lines(buffers.panel, floats_from(batch, 0) + column,
                                          Batch::padded(op.columns, false), batch.count, round_up(length, kRunLength),
                                          sums[0]);
    }
    for (i64 token = 0; token < batch.count; ++token)
      std::ranges::copy(sums[token], buffers.sums + token * kTaskRows + row);
  }
}

// Few tokens, and 4-bit codes that stand for one of 16 levels times a scale. They are multiplied as they are stored.

constexpr int kNibbleColumns = 8192;  // The columns whose scales are read at once.

bool has_plain_nibbles(const Weights& w) {
  const bool is_symmetric = w.format == Grouped<4>::kId && !w.has(kZeroPoints) && !w.has(kReordered);
  const bool has_levels = w.format == Nf4::kId || w.format == Fp4::kId || w.format == Mxfp4::kId;
  return (is_symmetric || has_levels) && w.block_columns >= kRunLength && kNibbleColumns % w.block_columns == 0 &&
         w.columns % w.block_columns == 0 && w.columns >= Batch::kWordColumns;
}

template <class Format>
constexpr std::array<u8, kRunLength> kColumnsInSlots = [] {
  std::array<u8, kRunLength> columns{};
  for (int slot = 0; slot < kRunLength; ++slot) columns[slot] = NibbleOrder<Format>::column_in(slot);
  return columns;
}();

void pack_for_nibbles(const Batch& batch, int token) {
  pack_line(batch, token);
  const int format = batch.op.w.weights().format;
  const auto& columns = format == Grouped<4>::kId ? kColumnsInSlots<Grouped<4>>
                        : format == Mxfp4::kId    ? kColumnsInSlots<Mxfp4>
                                                  : kColumnsInSlots<Table4>;
  const i64 lanes = batch.variant.lanes;
  for (float* group = floats_from(batch, token); group < floats_from(batch, token) + batch.op.columns;
       group += 8 * lanes) {
    float plain[8 * kWidestVector];
    std::copy_n(group, 8 * lanes, plain);
    for (u64 word = 0; word < static_cast<u64>(lanes); ++word) {
      for (u64 nibble = 0; nibble < 8; ++nibble)
        group[nibble * lanes + word] = plain[word / 4 * kRunLength + columns[word % 4 * 8 + nibble]];
    }
  }
}

void read_scales(const Batch& batch, i64 first, int count, float* scales) {
  const Weights& w = batch.op.w.weights();
  if (w.format == Mxfp4::kId) {
    std::transform(w.part<u8>(kScales) + first, w.part<u8>(kScales) + first + count, scales, E8m0::decode);
  } else if (w.has(kNested)) {
    const float* table = w.part<float>(kScaleTable);
    const float offset = *w.part<float>(kScaleOffset);
    for (i64 block = first; block < first + count; ++block) {
      const float group = w.part<float>(kScaleScales)[block >> nested::kGroupShift];
      scales[block - first] = nested::decode(table[w.part<u8>(kScales)[block]], group, offset);
    }
  } else {
    const int dtype = w.format == Grouped<4>::kId ? w.scale_dtype : KL_F32;
    batch.variant.widen(w.part<u8>(kScales) + first * bytes_of_dtype(dtype), dtype, count, scales);
  }
  std::fill_n(scales + count, kWidestVector, 0.0F);
}

void multiply_nibbles(const Batch& batch, i64 first_row, int rows, ThreadBuffers& buffers) {
  static constexpr float kCentred[] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  const MatmulOperands& op = batch.op;
  const Weights& w = op.w.weights();
  const float* levels = w.format == Grouped<4>::kId ? kCentred : op.w.table();
  for (int row = 0; row < rows; ++row) {
    for (i64 column = 0; column < op.columns; column += kNibbleColumns) {
      const i64 index = w.index_of(op.first_weight_row() + first_row + row, column);
      const int length = length_from(column, op.columns, kNibbleColumns);
      read_scales(batch, index >> w.block_shift, length >> w.block_shift, buffers.panel);
      const NibbleRow nibbles{w.part<u8>(kCodes) + index / 2, length / 8, buffers.panel, w.block_shift - 3, levels};
      for (i64 token = 0; token < batch.count; ++token)
        buffers.sums[token * kTaskRows + row] +=
            batch.variant.floats.multiply_nibbles(nibbles, floats_from(batch, token) + column);
    }
  }
}

// Few tokens by transposed weights: each output row is a sum of the stored rows, as in SpMM.

void decode_transposed(const MatmulOperands& op, i64 column, int length, i64 first_row, int rows,
                       ThreadBuffers& buffers) {
  for (i64 k = 0; k < length; ++k)
    op.w.decode(op.first_weight_row() + column + k, first_row, rows, buffers.panel + k * kTransposedPitch);
}

void multiply_transposed_lines(const Batch& batch, i64 first_row, int rows, ThreadBuffers& buffers) {
  constexpr int kStoredRows = 32;
  const float* lines[kStoredRows];
  for (i64 k = 0; k < kStoredRows; ++k) lines[k] = buffers.panel + k * kTransposedPitch;
  for (i64 column = 0; column < batch.op.columns; column += kStoredRows) {
    const int length = length_from(column, batch.op.columns, kStoredRows);
    decode_transposed(batch.op, column, length, first_row, rows, buffers);
    for (i64 token = 0; token < batch.count; ++token)
      batch.variant.sparse_floats.add_rows(lines, floats_from(batch, token) + column, length, rows,
                                           buffers.sums + token * kTaskRows);
  }
}

// Many tokens: each decoded panel of weights meets every tile of tokens.

float* tile_from(const Batch& batch, i64 first_token, i64 column) {
  return reinterpret_cast<float*>(batch.memory) + first_token * batch.op.columns + column * batch.tile_tokens();
}

void pack_tile(const Batch& batch, int first) {
  constexpr int kColumnsAtOnce = 128;
  const i64 width = batch.tile_tokens();
  for (i64 column = 0; column < batch.op.columns; column += kColumnsAtOnce) {
    const int length = length_from(column, batch.op.columns, kColumnsAtOnce);
    for (int token = 0; token < width; ++token) {
      alignas(64) float values[kColumnsAtOnce];
      if (first + token < batch.count) {
        batch.op.load_input(batch.first + first + token, column, length, values);
      } else {
        std::ranges::fill(values, 0.0F);
      }
      float* to = tile_from(batch, first, column) + token;
      for (i64 i = 0; i < length; ++i) to[i * width] = values[i];
    }
  }
}

void multiply_tiles(const Batch& batch, i64 first_row, int rows, ThreadBuffers& buffers) {
  const MatmulOperands& op = batch.op;
  const FloatLoops& loops = batch.variant.floats;
  for (i64 column = 0; column < op.columns; column += kPanelColumns) {
    const int length = length_from(column, op.columns, kPanelColumns);
    if (op.transposed) decode_transposed(op, column, length, first_row, rows, buffers);
    for (i64 k = 0; op.transposed && k < length; ++k)
      std::fill_n(buffers.panel + k * kTransposedPitch + rows, round_up(rows, loops.tile_rows) - rows, 0.0F);
    for (i64 row = 0; row < rows; row += loops.tile_rows) {
      for (i64 r = 0; !op.transposed && r < loops.tile_rows; ++r) {
        const i64 own = op.first_weight_row() + first_row + lesser<i64>(row + r, rows - 1);
        op.w.decode(own, column, length, buffers.panel + r * kPanelPitch);
      }
      for (int token = 0; token < batch.count; token += batch.tile_tokens()) {
        loops.multiply_tile(buffers.panel + (op.transposed ? row : 0), op.transposed, tile_from(batch, token, column),
                            length, batch.count - token, buffers.sums + row * kAccumulatorPitch + token);
      }
    }
  }
}

}  // namespace

Method float_method(const Batch& batch) {
  if (batch.count > kMostFewTokens) return {true, pack_tile, multiply_tiles};
  if (batch.op.transposed) return {false, pack_line, multiply_transposed_lines};
  if (batch.count <= batch.variant.lanes / 4 && has_plain_nibbles(batch.op.w.weights()))
    return {false, pack_for_nibbles, multiply_nibbles};
  return {false, pack_line, multiply_lines};
}

}  // namespace kernlet::cpu
