// The products for an x in 8 bits. loops.hpp gives the layouts.
#include <numeric>

#include "core/cpu/matmul/batch.hpp"

namespace kernlet::cpu {
namespace {

const IntegerLoops& loops_of(const Batch& batch) {
  return *batch.variant.integer_loops_for(batch.op.w.weights().format);
}

// The blocks of one of the expert's rows, from the one that starts with this run.
const u8* blocks_at(const Batch& batch, const IntegerLoops& loops, i64 row, i64 run) {
  const Weights& w = batch.op.w.weights();
  const i64 block = (batch.op.first_weight_row() + row) * w.blocks_per_row + (run == 0 ? 0 : run / loops.block_runs);
  return w.part<u8>(kCodes) + block * loops.block_bytes;
}

// Quantizes a token to 8 bits. `visit` takes each run's number and the run.
template <class Visitor>
void round_token(const Batch& batch, int token, const Visitor& visit) {
  constexpr i64 kColumnsAtOnce = 512;
  for (i64 column = 0; column < batch.op.columns; column += kColumnsAtOnce) {
    alignas(64) float values[kColumnsAtOnce];
    const i64 length = lesser<i64>(batch.op.columns - column, kColumnsAtOnce);
    batch.op.x.decode(batch.op.first_token + batch.first + token, column, length, values);
    for (i64 i = 0; i < length; i += kRunLength) visit((column + i) / kRunLength, RoundedRun::of(values + i));
  }
}

int sum_of(const signed char* codes, int count) { return std::accumulate(codes, codes + count, 0); }

// For each column a token has a byte of codes, half a byte each of bases and scales, and a byte of room for
// factors.
RoundedToken token_at(const Batch& batch, i64 token) {
  const i64 columns = Batch::padded(batch.op.columns, true);
  u8* codes = batch.memory + 3 * token * columns;
  auto* scales = reinterpret_cast<float*>(codes + columns + columns / 2);
  return {reinterpret_cast<signed char*>(codes), reinterpret_cast<int*>(codes + columns), scales, scales + columns / 8};
}

void pack_token(const Batch& batch, int token) {
  constexpr int kHalf = kRunLength / 2;
  const RoundedToken to = token_at(batch, token);
  std::fill(to.codes, token_at(batch, token + 1).codes, 0);
  const int zero = loops_of(batch).zero;
  const i64 pieces = batch.variant.lanes / 4;
  round_token(batch, token, [&](i64 run, const RoundedRun& rounded) {
    const i64 piece = run & (pieces - 1);
    signed char* first = to.codes + (run - piece) * kRunLength + piece * kHalf;
    std::memcpy(first, rounded.codes, kHalf);
    std::memcpy(first + pieces * kHalf, rounded.codes + kHalf, kHalf);
    for (i64 lane = 0; zero != 0 && lane < 4; ++lane)
      to.bases[4 * run + lane] =
          -zero * (sum_of(rounded.codes + 4 * lane, 4) + sum_of(rounded.codes + kHalf + 4 * lane, 4));
    std::fill_n(to.scales + 4 * run, 4, rounded.scale);
    float* factor = to.factors + 2 * run - run % 8;
    factor[0] = rounded.scale;
    factor[8] = rounded.scale * static_cast<float>(-sum_of(rounded.codes, kRunLength));
  });
}

void multiply_by_rows(const Batch& batch, i64 first_row, int rows, ThreadBuffers& buffers) {
  const IntegerLoops& loops = loops_of(batch);
  for (int row = 0; row < rows; ++row) {
    const u8* blocks = blocks_at(batch, loops, first_row + row, 0);
    for (i64 token = 0; token < batch.count; ++token)
      buffers.sums[token * kTaskRows + row] =
          loops.multiply_row(blocks, batch.op.columns / kRunLength, token_at(batch, token));
  }
}

u32* tile_at(const Batch& batch, i64 first_token, i64 run) {
  const i64 runs_before = first_token * (batch.op.columns / kRunLength) + run * batch.tile_tokens();
  return reinterpret_cast<u32*>(batch.memory) + runs_before * kRoundedLines;
}

void pack_rounded_tile(const Batch& batch, int first) {
  const i64 width = batch.tile_tokens();
  const int zero = loops_of(batch).zero;
  if (first + width > batch.count) std::fill(tile_at(batch, first, 0), tile_at(batch, first + width, 0), 0);
  for (int token = first; token < lesser<i64>(first + width, batch.count); ++token) {
    round_token(batch, token, [&](i64 run, const RoundedRun& rounded) {
      u32* to = tile_at(batch, first, run) + (token - first);
      for (i64 line = 0; line < kBaseLine; ++line)
        std::memcpy(to + line * width, rounded.codes + 4 * line, sizeof(u32));
      const int sum = sum_of(rounded.codes, kRunLength);
      to[kBaseLine * width] = -zero * sum;
      to[kScaleLine * width] = bits_of(rounded.scale);
      to[kSumLine * width] = bits_of(rounded.scale * static_cast<float>(-sum));
    });
  }
}

void multiply_rounded_tiles(const Batch& batch, i64 first_row, int rows, ThreadBuffers& buffers) {
  const IntegerLoops& loops = loops_of(batch);
  const i64 all_runs = batch.op.columns / kRunLength;
  for (i64 row = 0; row < rows; row += loops.tile_rows) {
    for (i64 run = 0; run < all_runs; run += UnpackedRow::kMostRuns) {
      const auto runs = static_cast<int>(lesser<i64>(all_runs - run, UnpackedRow::kMostRuns));
      for (i64 r = 0; r < loops.tile_rows; ++r)
        loops.unpack(blocks_at(batch, loops, first_row + lesser<i64>(row + r, rows - 1), run), runs, buffers.rows[r]);
      for (int token = 0; token < batch.count; token += batch.tile_tokens())
        loops.multiply_tile(buffers.rows, tile_at(batch, token, run), runs, batch.count - token,
                            buffers.sums + row * kAccumulatorPitch + token);
    }
  }
}

}  // namespace

Method integer_method(const Batch& batch) {
  if (batch.count <= kMostFewRoundedTokens) return {false, pack_token, multiply_by_rows};
  return {true, pack_rounded_tile, multiply_rounded_tiles};
}

}  // namespace kernlet::cpu
