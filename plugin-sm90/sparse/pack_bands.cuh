// Packs a band's entries for spmm_slabs, in the layout of PackedBands.
//
// ldmatrix reads the rows of eight entries, an octet, at once. They are in different banks if their columns differ
// modulo 8. So the r-th entry of each bank goes to octet r, and those for which no octet is left fill the gaps.
#pragma once

#include "plugins/families/sparse/kernels/bands.cuh"
#include "plugins/families/sparse/kernels/planes.cuh"

namespace kernlet::kernels::pack_bands {

using Arguments = PackArguments;
constexpr int kBanks = PackedBands::kBanks;

// The entries of one slab in each bank.
struct BankCounts {
  int of[kBanks];

  [[nodiscard]] __device__ __forceinline__ int total() const {
    int sum = 0;
#pragma unroll
    for (const int count : of) sum += count;
    return sum;
  }

  // The slot of a bank's entry of this rank. The gaps are filled from the last octet, by rank and then by bank.
  [[nodiscard]] __device__ __forceinline__ int slot_of(int bank, int rank, int octets) const {
    if (rank < octets) return rank * kBanks + bank;
    int before = 0;
#pragma unroll
    for (int other = 0; other < kBanks; ++other) before += max(min(of[other], rank + (other < bank ? 1 : 0)) - octets, 0);
#pragma unroll 1
    for (int octet = octets - 1;; --octet) {
#pragma unroll
      for (int other = 0; other < kBanks; ++other) {
        if (of[other] <= octet && before-- == 0) return octet * kBanks + other;
      }
    }
  }
};

constexpr int kNoEntry = -1;

// One warp's work: it gives each of the slab's entries a slot.
__device__ __forceinline__ void assign_slots(const Arguments& a, const sparse::Span& span, int first_column,
                                             const BankCounts& counts, int steps, int* slots) {
  const int lane = ptx::lane_index();
  for (int step = 0; step < steps; ++step) slots[step * kWarpSize + lane] = kNoEntry;
  __syncwarp();
  int seen = 0;  // Lane i counts the entries of bank i.
  const auto entries = static_cast<int>(span.end - span.begin);
#pragma unroll 2
  for (int entry = lane; entry - lane < entries; entry += kWarpSize) {
    const u32 row = entry < entries ? static_cast<u32>(a.product.pattern.index_of(span.begin + entry)) - first_column : ~0U;
    const u32 taken = __ballot_sync(ptx::kFullMask, row < static_cast<u32>(a.packed.slab_rows));
    if (taken == 0) continue;
    u32 of_own_bank = taken;
    u32 of_counted_bank = taken;
#pragma unroll
    for (int bit = 1; bit < kBanks; bit *= 2) {
      const u32 with_bit = __ballot_sync(ptx::kFullMask, (row & bit) != 0);
      of_own_bank &= (row & bit) != 0 ? with_bit : ~with_bit;
      of_counted_bank &= (lane & bit) != 0 ? with_bit : ~with_bit;
    }
    const int rank = __shfl_sync(ptx::kFullMask, seen, row % kBanks) + ptx::rank_among(of_own_bank);
    seen += __popc(of_counted_bank);
    if ((taken >> lane & 1) != 0) slots[counts.slot_of(row % kBanks, rank, steps * kWarpSize / kBanks)] = entry;
  }
  __syncwarp();
}

// An entry's vector with 16 bits for each value: a float of b's type, or an integer in the low byte.
__device__ __forceinline__ uint4 load_vector(const sparse::Product& p, i64 entry, bool exists) {
  const u8* vector = p.a.line(0, entry);
  const int size = exists ? static_cast<int>(p.a.pitch) : 0;
  u32 words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = ptx::ld_global_or_zero(reinterpret_cast<const u32*>(vector) + i, size >= 4 * (i + 1));
  words[0] |= ptx::ld_global_or_zero(vector, size == 1 || size == 2) | ptx::ld_global_or_zero(vector + 1, size == 2) << 8;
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
  const int row = entry == kNoEntry ? a.packed.zero_row + lane % kBanks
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
  reinterpret_cast<u16*>(to + kWarpSize * PackedBands::fragment_bytes(p.b.dtype))[lane] = row * kBanks + row % kBanks;
}

// A block takes a band, and its warps take turns with the slabs.
template <class Arch, class A, class B, BandTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  __shared__ BankCounts counts[PackedBands::kMostSlabs];
  __shared__ int slots[kTile.warps][PackedBands::kMostSlots];
  __shared__ uint4 rooms[kTile.warps][kWarpSize];
  static_assert(kTile.threads() == PackedBands::kMostSlabs * kBanks, "a thread clears each count");
  const sparse::Pattern& pattern = a.product.pattern;
  const PackedBands& packed = a.packed;
  const int warp = ptx::warp_index();
  const int lane = ptx::lane_index();
  counts[threadIdx.x / kBanks].of[threadIdx.x % kBanks] = 0;
  __syncthreads();
  ptx::griddep_wait<Arch>();

  // Count. spmm_general reports a faulty band, and computes one that is too full.
  sparse::Fault fault;
  const sparse::Span span = pattern.vectors_of(blockIdx.x, fault);
  const bool is_too_long = span.end - span.begin > packed.slabs * PackedBands::kMostSlots;
#pragma unroll 2
  for (i64 entry = span.begin + threadIdx.x; entry < span.end && !is_too_long; entry += kTile.threads()) {
    if (const auto column = static_cast<int>(pattern.checked_column(entry, pattern.index_of(entry), fault)); column >= 0)
      atomicAdd(&counts[column / packed.slab_rows].of[column % kBanks], 1);
  }
  const bool is_faulty = __syncthreads_or(fault.exists() ? 1 : 0) != 0;
  const int in_own_slab = counts[lane].total();
  const bool is_marked = is_faulty || is_too_long || __any_sync(ptx::kFullMask, in_own_slab > PackedBands::kMostSlots) != 0;
  const int own_steps = is_marked ? 0 : divide_up(in_own_slab, kWarpSize);
  if (warp == 0) packed.counts[i64{blockIdx.x} * PackedBands::kMostSlabs + lane] = own_steps;
  if (threadIdx.x == 0) packed.marks[blockIdx.x] = is_marked ? 1 : 0;

  // Sort and write.
  const int steps_before = ptx::warp_inclusive_sum(own_steps) - own_steps;
  const int step_bytes = PackedBands::step_bytes(a.product.b.dtype);
#pragma unroll 1
  for (int slab = warp; slab < packed.slabs; slab += kTile.warps) {
    const int steps = __shfl_sync(ptx::kFullMask, own_steps, slab);
    const i64 first = packed.first_step(blockIdx.x, span.begin) + __shfl_sync(ptx::kFullMask, steps_before, slab);
    if (steps == 0) continue;
    assign_slots(a, span, slab * packed.slab_rows, BankCounts(counts[slab]), steps, slots[warp]);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      write_step(a, span, slab * packed.slab_rows, slots[warp][step * kWarpSize + lane], rooms[warp],
                 packed.steps + (first + step) * step_bytes);
    }
  }
}

}  // namespace kernlet::kernels::pack_bands
