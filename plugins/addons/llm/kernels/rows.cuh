// Gathers and scatters rows. A thread takes a quad, or a whole run if it encodes one.
#pragma once

#include "plugins/addons/llm/kernels/cache_blocks.hpp"
#include "plugins/addons/llm/kernels/quads.cuh"
#include "plugins/kernels/report.cuh"

namespace kernlet::kernels {

// Calls `move(place, part of the row, index)` for the thread's item, of which each row has `parts`.
template <class Arch, auto kTile, class Move>
__device__ __forceinline__ void move_item(const RowsArguments& a, u32 parts, const Move& move) {
  const u32 row = item_of_thread<kTile>() / parts;
  const u32 part = item_of_thread<kTile>() % parts;
  const Place at = a.extent.place_of(row);
  ptx::griddep_launch_and_wait<Arch>();
  if (row >= a.extent.rows) return;
  const i64 index = a.index_at(at);
  if (index == RowIndices::kFaulty && part == 0) report_fault(a.report, Report::kBadIndex, a.piece.row_in_whole(row));
  move(at, part, index);
}

namespace gather {

using Arguments = RowsArguments;

template <class Arch, class Format, class T, auto kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  const u32 length = a.extent.length;
  move_item<Arch, kTile>(a, a.extent.quads(), [&](const Place& at, u32 quad, i64 index) {
    Quad values = quad_of([&](int) { return index == RowIndices::kNone ? 0 : float_from_bits(kNanBits); });
    if (index >= 0) values = load_quad(a.table_row(at, index), quad * kQuad, length);
    if (a.addend.exists()) {
      const Quad addend = load_quad(a.addend[at], quad * kQuad, length);
      values = quad_of([&](int i) { return values.of[i] + addend.of[i]; });
    }
    store_quad<Arch>(a.values[at], quad * kQuad, length, values);
  });
}

}  // namespace gather

namespace scatter {

using Arguments = RowsArguments;

template <class Arch, class Format, class T, auto kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  const u32 length = a.extent.length;
  move_item<Arch, kTile>(a, a.scattered_parts(), [&](const Place& at, u32 part, i64 index) {
    if (index < 0) return;
    const Row to = a.table_row(at, index);
    if (block_bytes_of(to.type) == 0) {
      store_quad<Arch>(to, part * kQuad, length, load_quad(a.values[at], part * kQuad, length));
      return;
    }
    Quad quads[kRunLength / kQuad];
    load_quads(a.values[at], part * kRunLength, kQuad, length, quads);
    RunValues values;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) values[i] = quads[i / kQuad].of[i % kQuad];
    encode_run(values, to, part);
  });
}

}  // namespace scatter
}  // namespace kernlet::kernels
