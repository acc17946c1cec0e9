// Packs a band's entries for spmm_slabs, in the layout of PackedBands.
//
// ldmatrix reads the rows of eight entries, an octet, at once. They are in different banks if their columns differ
// modulo 8. So the r-th entry of each bank goes to octet r, and those for which no octet is left fill the gaps.
#pragma once

#include "plugins/families/sparse/kernels/general.cuh"
#include "plugins/families/sparse/kernels/planes.cuh"

namespace kernlet::kernels::pack_bands {

using Arguments = PackArguments;
constexpr int kBanks = PackedBands::kBanks;

// A slab's entries: their number, and the stretch of the band that they are in.
struct SlabEntries {
  int count;
  int begin;
  int end;
};

constexpr int kNoEntry = -1;

// One warp's work: it gives each of the slab's entries a slot. Those that are left over wait at the end of `slots`,
// and then fill the gaps from the last octet, which has the most.
__device__ __forceinline__ void assign_slots(const Arguments& a, const u32* words, sparse::Span among, int first_column,
                                             int steps, short* slots) {
  const int lane = ptx::lane_index();
  for (int step = 0; step < steps; ++step) slots[step * kWarpSize + lane] = kNoEntry;
  __syncwarp();
  short* left_over = slots + PackedBands::kMostSlots;
  int left = 0;
  int seen = 0;  // Lane i counts the entries of bank i.
  const int stride = a.product.pattern.wide_indices ? 2 : 1;
#pragma unroll 1
  for (auto entry = static_cast<int>(among.begin) + lane; entry - lane < among.end; entry += kWarpSize) {
    const u32 row = entry < among.end ? words[entry * stride] - first_column : ~0U;
    const bool is_taken = row < static_cast<u32>(a.packed.slab_rows);
    u32 of_own_bank = __ballot_sync(ptx::kFullMask, is_taken);
    u32 of_counted_bank = of_own_bank;
#pragma unroll
    for (int bit = 1; bit < kBanks; bit *= 2) {
      const u32 with_bit = __ballot_sync(ptx::kFullMask, (row & bit) != 0);
      of_own_bank &= (row & bit) != 0 ? with_bit : ~with_bit;
      of_counted_bank &= (lane & bit) != 0 ? with_bit : ~with_bit;
    }
    const int rank = __shfl_sync(ptx::kFullMask, seen, row % kBanks) + ptx::rank_among(of_own_bank);
    seen += __popc(of_counted_bank);
    const bool has_octet = rank < steps * kWarpSize / kBanks;
    const u32 waiting = __ballot_sync(ptx::kFullMask, is_taken && !has_octet);
    if (is_taken)
      (has_octet ? slots[rank * kBanks + row % kBanks] : left_over[left + ptx::rank_among(waiting)]) = entry;
    left += __popc(waiting);
  }
  __syncwarp();
#pragma unroll 1
  for (int slot = steps * kWarpSize - 1 - lane; left > 0; slot -= kWarpSize) {
    const u32 gaps = __ballot_sync(ptx::kFullMask, slots[slot] == kNoEntry);
    if (const int own = left - 1 - ptx::rank_among(gaps); (gaps >> lane & 1) != 0 && own >= 0)
      slots[slot] = left_over[own];
    left -= __popc(gaps);
  }
  __syncwarp();
}

// An entry's vector with 16 bits for each value: a float of b's type, or an integer in the low byte.
__device__ __forceinline__ uint4 load_vector(const sparse::Product& p, i64 entry, bool exists) {
  const u8* vector = p.a.line(0, entry);
  const int size = exists ? static_cast<int>(p.a.pitch) : 0;
  u32 words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    words[i] = ptx::ld_global_or_zero(reinterpret_cast<const u32*>(vector) + i, size >= 4 * (i + 1));
  words[0] |= ptx::ld_global_or_zero(vector, size == 1 || size == 2) | ptx::ld_global_or_zero(vector + 1, size == 2)
                                                                           << 8;
  if (!sparse::is_integer(p.a.dtype)) return {words[0], words[1], words[2], words[3]};
  if (p.b.dtype == F16::kDtype) return floats_of_integers<F16>({words[0], words[1]}, p.a.dtype);
  if (p.b.dtype == Bf16::kDtype) return floats_of_integers<Bf16>({words[0], words[1]}, p.a.dtype);
  if (sparse::bits_in(p.a.dtype) == 4) {
    words[1] = raised_nibbles(widen_nibbles(words[0] >> 16, false), 0);
    words[0] = raised_nibbles(widen_nibbles(words[0], false), 0);
  }
  return {__byte_perm(words[0], 0, 0x1100), __byte_perm(words[0], 0, 0x3322), __byte_perm(words[1], 0, 0x1100),
          __byte_perm(words[1], 0, 0x3322)};
}

// `room` is 32 chunks of the warp's shared memory, through which ldmatrix transposes the vectors.
__device__ __forceinline__ void write_step(const Arguments& a, const sparse::Span& span, int first_column, int entry,
                                           uint4* room, u8* to) {
  const sparse::Product& p = a.product;
  const int lane = ptx::lane_index();
  const int row = entry == kNoEntry ? a.packed.slab_rows + lane % kBanks
                                    : static_cast<int>(p.pattern.index_of(span.begin + entry)) - first_column;
  room[lane] = load_vector(p, span.begin + entry, entry != kNoEntry);
  __syncwarp();
  const uint4 fragment = ptx::ldmatrix_x4_trans(room + lane);
  __syncwarp();
  if (sparse::is_integer(p.b.dtype)) {
    reinterpret_cast<uint2*>(to)[lane] = {plane_of(fragment.x, fragment.y, 0), plane_of(fragment.z, fragment.w, 0)};
  } else {
    reinterpret_cast<uint4*>(to)[lane] = fragment;
  }
  reinterpret_cast<u16*>(to + kWarpSize * PackedBands::fragment_bytes(p.b.dtype))[PackedBands::place_of(lane)] =
      row * kBanks + row % kBanks;
}

// The fallback for a band that is faulty, or too full.
template <class Acc>
__device__ __noinline__ void multiply_band(const Arguments& a) {
  const sparse::Product& p = a.product;
  sparse::Fault fault;
  for (i64 column = threadIdx.x; column < p.length; column += blockDim.x)
    multiply_column<Acc>(p, 0, blockIdx.x, column, fault);
  if (fault.exists()) sparse::poison_rows(p.pattern, blockIdx.x, p.c.to, 0, {threadIdx.x, p.length}, blockDim.x);
  report_if_any(a.report, fault);
}

// A block takes a band, and its warps take turns with the slabs.
template <class Arch, class A, class B, BandTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  constexpr int kMostEntries = 0x7FFF;
  __shared__ SlabEntries of_slabs[PackedBands::kMostSlabs];
  __shared__ short slots[kTile.warps][2 * PackedBands::kMostSlots];
  __shared__ uint4 rooms[kTile.warps][kWarpSize];
  const sparse::Product& p = a.product;
  const PackedBands& packed = a.packed;
  const int warp = ptx::warp_index();
  const int lane = ptx::lane_index();
  if (warp == 0) of_slabs[lane] = {0, kMostEntries, 0};
  __syncthreads();
  ptx::griddep_wait<Arch>();

  // Count.
  sparse::Fault fault;
  const sparse::Span span = p.pattern.vectors_of(blockIdx.x, fault);
  const bool is_too_long = span.end - span.begin > kMostEntries;
  const int entries = is_too_long ? 0 : static_cast<int>(span.end - span.begin);
#pragma unroll 2
  for (int entry = threadIdx.x; entry - lane < entries; entry += kTile.threads()) {
    if (entry < entries) ptx::prefetch_l1(p.a.line(0, span.begin + entry));
    const i64 index = entry < entries ? p.pattern.index_of(span.begin + entry) : 0;
    const auto column = static_cast<int>(p.pattern.checked_column(span.begin + entry, index, fault));
    const int slab = entry < entries && column >= 0 ? column / packed.slab_rows : -1;
    const u32 alike = __match_any_sync(ptx::kFullMask, slab);
    if (slab < 0 || ptx::rank_among(alike) != 0) continue;
    atomicAdd(&of_slabs[slab].count, __popc(alike));
    atomicMin(&of_slabs[slab].begin, entry);
    atomicMax(&of_slabs[slab].end, entry - lane + ptx::bit_width(alike));
  }
  const bool is_faulty = __syncthreads_or(fault.exists() ? 1 : 0) != 0;
  const int in_own_slab = of_slabs[lane].count;
  const bool is_unfit =
      is_faulty || is_too_long || __any_sync(ptx::kFullMask, in_own_slab > PackedBands::kMostSlots) != 0;
  const int own_steps = is_unfit ? 0 : divide_up(in_own_slab, kWarpSize);
  const auto first_step = static_cast<u32>(packed.first_step(blockIdx.x, span.begin));
  if (warp == 0) packed.counts[i64{blockIdx.x} * PackedBands::kMostSlabs + lane] = own_steps;
  if (threadIdx.x == 0) packed.first_steps[blockIdx.x] = is_unfit ? PackedBands::kDone : first_step;
  if (is_unfit) return sparse::is_integer(p.b.dtype) ? multiply_band<i64>(a) : multiply_band<float>(a);

  // Sort and write.
  const int steps_before = ptx::warp_inclusive_sum(own_steps) - own_steps;
  const int step_bytes = PackedBands::step_bytes(p.b.dtype);
#pragma unroll 1
  for (int slab = warp; slab < packed.slabs; slab += kTile.warps) {
    const int steps = __shfl_sync(ptx::kFullMask, own_steps, slab);
    const u32 first = first_step + __shfl_sync(ptx::kFullMask, steps_before, slab);
    if (steps == 0) continue;
    assign_slots(a, PrefetchedIndex::words_of(p.pattern, span.begin), {of_slabs[slab].begin, of_slabs[slab].end},
                 slab * packed.slab_rows, steps, slots[warp]);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      write_step(a, span, slab * packed.slab_rows, slots[warp][step * kWarpSize + lane], rooms[warp],
                 packed.steps + u64{first + step} * step_bytes);
    }
  }
}

}  // namespace kernlet::kernels::pack_bands
