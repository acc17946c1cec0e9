// SDDMM on the tensor cores, which gathers the rows of b that a band's entries name.
//
// The entries are on the 16-row side of the mma, and the band's rows of a on the 8-column side. Both are K-major,
// so lanes load their fragments straight from global memory: a chunk each, which permutes K in the same way on both
// sides. An octet is eight entries, half of an mma's rows. As in PTX's fragment layouts, g is lane / 4 and t is
// lane % 4.
#pragma once

#include "plugins/families/sparse/kernels/planes.cuh"
#include "plugins/families/sparse/kernels/sddmm_epilogue.cuh"

namespace kernlet::kernels::sddmm_vectors {

using Arguments = SparseArguments;

// The mma that one chunk of each operand feeds: four for 4-bit values, one for 16-bit integers, and otherwise two.
template <class T>
constexpr int kMmasPerChunk = sparse::bits_in(T::kDtype) == 4 ? 4 : 2 / kPlanes<T>;

template <class T>
__device__ __forceinline__ uint2 fragment_of(const uint4& chunk, int k_step, int plane) {
  if constexpr (kPlanes<T> == 2) return {plane_of(chunk.x, chunk.y, plane), plane_of(chunk.z, chunk.w, plane)};
  const uint2 words = k_step % 2 == 0 ? uint2{chunk.x, chunk.y} : uint2{chunk.z, chunk.w};
  if constexpr (kMmasPerChunk<T> == 4)
    return {raised_nibbles(words.x, k_step / 2), raised_nibbles(words.y, k_step / 2)};
  return words;
}

template <class Arch, class T, int kTiles>
__device__ __forceinline__ void mma_chunks(PlaneAccumulators<Arch, T, T, kTiles>& acc, const uint4 (&of_b)[2 * kTiles],
                                           const uint4& of_a) {
  using Accumulators = PlaneAccumulators<Arch, T, T, kTiles>;
#pragma unroll
  for (int k_step = 0; k_step < kMmasPerChunk<T>; ++k_step) {
    typename Accumulators::DenseTiles tiles;
    typename Accumulators::VectorTile rows;
#pragma unroll
    for (int plane = 0; plane < kPlanes<T>; ++plane) {
      rows[plane] = fragment_of<T>(of_a, k_step, plane);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const uint2 top = fragment_of<T>(of_b[2 * tile], k_step, plane);
        const uint2 bottom = fragment_of<T>(of_b[2 * tile + 1], k_step, plane);
        tiles[tile][plane] = {top.x, bottom.x, top.y, bottom.y};
      }
    }
    acc.mma(tiles, rows);
  }
}

constexpr int kQuadBytes = 4 * kChunkBytes;

// The products of a band's rows with the rows of b that a group of entries names. Lane i has the column of entry i.
template <class Arch, class T, SddmmTile kTile>
class Sampler {
 public:
  static constexpr int kOctets = kTile.entries_per_warp / 8;
  using Pairs = AlignedArray<AccumulatorOf<T, T>, 2>[kOctets];

  __device__ __forceinline__ Sampler(const sparse::Product& p, const WarpTask& task)
      : p_(p),
        batch_(task.batch),
        bytes_(static_cast<int>(sparse::bytes_for(T::kDtype, p.length))),
        has_row_(ptx::lane_index() / 4 < p.pattern.rows_in(task.band)),
        own_row_(p.a.line(task.batch, (task.band << p.pattern.vector_shift) + ptx::lane_index() / 4) + in_quad()) {}

  // The mainloop in which a quad of lanes takes an entry, and keeps several chunks of its row in flight.
  __device__ __forceinline__ void mainloop_by_quads(const int (&columns)[kOctets], Pairs& pairs) const {
    const u8* rows[kOctets];
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) rows[octet] = row_of_b(columns[octet], in_quad());
    PlaneAccumulators<Arch, T, T, kOctets / 2> acc(p_.a.dtype, p_.b.dtype);
#pragma unroll 1
    for (int start = 0; start < bytes_; start += kTile.steps_in_flight * kQuadBytes) {
      uint4 of_a[kTile.steps_in_flight];
      uint4 of_b[kTile.steps_in_flight][kOctets];
#pragma unroll
      for (int step = 0; step < kTile.steps_in_flight; ++step) {
        const int at = start + step * kQuadBytes;
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet)
          of_b[step][octet] =
              ptx::ld_global_v4_or_zero(rows[octet] + at, columns[octet] >= 0 && at + in_quad() < bytes_);
        of_a[step] = chunk_of_a(at);
      }
#pragma unroll
      for (int step = 0; step < kTile.steps_in_flight; ++step) mma_chunks(acc, of_b[step], of_a[step]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) pairs[i / 2].values[i % 2] = acc.at(i / 4, i % 4);
  }

  // The mainloop in which two quads share an entry, so that they load a whole cache line. Each half of b's line meets
  // both halves of a's, and a quad keeps the accumulators of the half that matches its own.
  __device__ __forceinline__ void mainloop_by_lines(int own_column, Pairs& pairs) const {
    const int lane = ptx::lane_index();
    const int in_line = lane % 8 * kChunkBytes;
    const u8* rows[2 * kOctets];
    bool exists[2 * kOctets];
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const int column = __shfl_sync(ptx::kFullMask, own_column, i / 2 * 8 + lane / 8 * 2 + i % 2);
      exists[i] = column >= 0;
      rows[i] = row_of_b(column, in_line);
    }
    PlaneAccumulators<Arch, T, T, kOctets> early(p_.a.dtype, p_.b.dtype);
    PlaneAccumulators<Arch, T, T, kOctets> late(p_.a.dtype, p_.b.dtype);
#pragma unroll 1
    for (int start = 0; start < bytes_; start += 2 * kQuadBytes) {
      uint4 of_b[2 * kOctets];
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i)
        of_b[i] = ptx::ld_global_v4_or_zero(rows[i] + start, exists[i] && start + in_line < bytes_);
      const uint4 of_a[] = {chunk_of_a(start), chunk_of_a(start + kQuadBytes)};
      mma_chunks(early, of_b, of_a[0]);
      mma_chunks(late, of_b, of_a[1]);
    }
    const bool is_late = in_line >= kQuadBytes;
    // Add up the two quads' halves of K.
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      auto top = is_late ? late.at(i / 2, i % 2) : early.at(i / 2, i % 2);
      auto bottom = is_late ? late.at(i / 2, 2 + i % 2) : early.at(i / 2, 2 + i % 2);
      exchange_with_lane(top, bottom, 4);
      pairs[i / 2].values[i % 2] = top + bottom;
    }
  }

 private:
  static __device__ __forceinline__ int in_quad() { return ptx::lane_index() % 4 * kChunkBytes; }

  [[nodiscard]] __device__ __forceinline__ const u8* row_of_b(int column, int byte) const {
    return p_.b.line(batch_, 0) + byte + u64{static_cast<u32>(p_.b.pitch)} * static_cast<u32>(column);
  }
  [[nodiscard]] __device__ __forceinline__ uint4 chunk_of_a(int at) const {
    return ptx::ld_global_v4_or_zero(own_row_ + at, has_row_ && at + in_quad() < bytes_);
  }

  const sparse::Product& p_;
  decltype(WarpTask::batch) batch_;
  int bytes_;
  bool has_row_;
  const u8* own_row_;
};

// `parts` warps share a band's entries.
template <class Arch, class A, class T, SddmmTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Own = Sampler<Arch, T, kTile>;
  static_assert(kTile.bytes_per_step == kQuadBytes || kTile.bytes_per_step == 2 * kQuadBytes,
                "one quad loads a step, or two do");
  const sparse::Product& p = a.product;
  const WarpTask task(p.pattern, a.parts, kTile.warps);
  const Own sampler(p, task);
  if (!task.begin<Arch>(p.pattern)) return;

  sparse::Fault fault;
  const sparse::Span span = part_of(p.pattern.vectors_of(task.band, fault), task.part, a.parts, kTile.entries_per_warp);
  for_each_entry_group<kTile.entries_per_warp>(p.pattern, span, fault, [&](i64 first, int own_column) {
    int columns[Own::kOctets];
#pragma unroll
    for (int octet = 0; octet < Own::kOctets; ++octet)
      columns[octet] = __shfl_sync(ptx::kFullMask, own_column, 8 * octet + ptx::lane_index() / 4);
    typename Own::Pairs pairs;
    if constexpr (kTile.bytes_per_step == 2 * kQuadBytes) {
      sampler.mainloop_by_lines(own_column, pairs);
    } else {
      sampler.mainloop_by_quads(columns, pairs);
    }
    sddmm_epilogue<Arch>(p, task, first, columns, pairs, fault);
  });
  report_and_poison(a.report, fault, [&] { poison_samples(a); });
}

}  // namespace kernlet::kernels::sddmm_vectors
