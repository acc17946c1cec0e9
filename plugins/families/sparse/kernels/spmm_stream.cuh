// SpMM of 2:4 integers by a few columns of 16-bit floats, as a pruned layer needs while it generates. It streams the
// values past the sparse tensor cores once.
//
// A warp keeps 256 rows of b in registers, and takes those 256 columns of each of the block's tiles of 16 rows. The
// warps' sums are added through shared memory. As in PTX's fragment layouts, g is lane / 4 and t is lane % 4.
//
// The order of k inside an mma is free, so a lane loads 16 consecutive bytes of rows g and g + 8. Call the columns that
// they stand for its region. Each mma takes two groups of four columns from each of a quad's four regions. The metadata
// is transposed within the quad to match, and so is b on its way to the registers.
#pragma once

#include "plugins/families/sparse/kernels/bands.cuh"
#include "plugins/families/sparse/kernels/planes.cuh"
#include "plugins/kernels/ptx/sparse_mma.cuh"

namespace kernlet::kernels {
namespace spmm_stream {

using Arguments = StreamArguments;
namespace layout = sparse::two_of_four;

// Transposes nibbles: in each half of its word, lane t gets nibble t of each lane of its quad.
__device__ __forceinline__ u32 transposed_in_quad(u32 word) {
  const int t = ptx::lane_index() % 4;
  word = __byte_perm(word, __shfl_xor_sync(ptx::kFullMask, word, 2), t < 2 ? 0x6240 : 0x3715);
  const u32 other = __shfl_xor_sync(ptx::kFullMask, word, 1);
  const u32 kept = t % 2 == 0 ? 0x0F0F0F0F : 0xF0F0F0F0;
  return (word & kept) | (__funnelshift_l(other, other, t % 2 == 0 ? 4 : 28) & ~kept);
}

template <class Arch, class A, class T, StreamTile kTile>
class Warp {
 public:
  static constexpr int kBits = sparse::bits_in(A::kDtype);
  static constexpr int kLoads = kBits / 4;  // The regions that a lane has in the warp's columns.
  static constexpr int kRegion = Arguments::kWarpDepth / 4 / kLoads;
  static constexpr int kWords = kRegion / 16;  // A word of metadata serves two mma.
  static constexpr int kOctets = kTile.columns / 8;

  struct Tile {
    uint4 values[kLoads][2];
    AlignedArray<u32, kWords> metadata[kLoads];
    float scales[2];
  };

  // A region past the end of the rows stands in for the last one. b is zero there.
  __device__ __forceinline__ Warp(const Arguments& a, int first_column)
      : a_(a),
        first_column_(first_column),
        slots_(static_cast<u32>(layout::slots_for(a.product.pattern.columns.whole))) {
    const sparse::Product& p = a.product;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const u32 slot = min((first_column + (4 * i + ptx::lane_index() % 4) * kRegion) / 2U, slots_ - kRegion / 2);
      ptx::keep_in_register(value_bytes_[i] = slot * kBits / 8);
      ptx::keep_in_register(words_[i] = slot / 32 * 32 + ptx::lane_index() / 4 * 4 + slot / 8 % 4);
    }
    scales_ = p.block_scales + min(first_column / 2U, slots_ - 1) / layout::kScaledSlots;
  }

  // A row past the last stands in for that, and its sums are not used.
  __device__ __forceinline__ void load(Tile& tile, u32 index) const {
    const sparse::Product& p = a_.product;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 row =
          min(index * kMmaRows + 8 * half + ptx::lane_index() / 4, static_cast<u32>(p.pattern.rows.count) - 1);
      const u8* line = p.a.data + u64{row} * static_cast<u32>(p.a.pitch);
#pragma unroll
      for (int i = 0; i < kLoads; ++i) ptx::ld_global_stream_if(tile.values[i][half], line + value_bytes_[i], true);
      tile.scales[half] = kBits == 4 && p.block_scales != nullptr
                              ? scales_[u64{row} * divide_up<u32>(slots_, layout::kScaledSlots)]
                              : 1;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      tile.metadata[i] = *reinterpret_cast<const AlignedArray<u32, kWords>*>(
          static_cast<const u32*>(p.pattern.indices) + u64{index} * slots_ + words_[i]);
    }
  }

  // A lane gets one chunk of each of the columns from `first` on.
  using Chunks = uint4[kTile.columns];
  __device__ __forceinline__ void load_b(Chunks& chunks, int first) const {
    const sparse::Product& p = a_.product;
    const int own = first_column_ + 8 * ptx::lane_index();
    const u8* from = p.b.line(0, first) + 2 * own;
    const int count = own < static_cast<int>(p.pattern.columns.count) ? static_cast<int>(p.length) - first : 0;
#pragma unroll
    for (int i = 0; i < kTile.columns; ++i)
      chunks[i] = ptx::ld_global_v4_or_zero(from + u64{static_cast<u32>(p.b.pitch)} * i, i < count);
  }

  // The same chunk of two neighbouring regions is in the same banks, so every other region swaps its chunks' halves.
  __device__ __forceinline__ void arrange_b(const Chunks& chunks, u8* room) {
    const int lane = ptx::lane_index();
    const int swaps = 8 * lane / kRegion % 2;
    const int odd_region = lane % 4 / 2;
    const auto* words =
        reinterpret_cast<const u32*>(room + lane / 4 * kStreamPitch) + odd_region * kRegion / 2 + lane % 2;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint4& c = chunks[8 * octet + i];
        auto* halves = reinterpret_cast<uint2*>(room + i * kStreamPitch);
        halves[2 * lane + swaps] = {c.x, c.y};
        halves[2 * lane + 1 - swaps] = {c.z, c.w};
      }
      __syncwarp();
#pragma unroll
      for (int mma = 0; mma < kMmas; ++mma) {
        const u32* early = words + mma / (2 * kWords) * 2 * kRegion + mma % (2 * kWords) * 4;
        const u32* late = early + kRegion;
        b_[octet][mma] = {early[2 * odd_region], late[2 * odd_region], early[2 - 2 * odd_region],
                          late[2 - 2 * odd_region]};
      }
      __syncwarp();
    }
  }

  // Stores the lane's sums for one tile.
  __device__ __forceinline__ void multiply(Tile& tile, int index, float4* to, sparse::Fault& fault) const {
    check(tile, index, fault);
    float4 acc[kOctets] = {};
#pragma unroll
    for (int i = 0; i < kMmas; i += 2) {
      const int region = i / (2 * kWords);
      const int word = i / 2 % kWords;
      const u32 metadata = transposed_in_quad(tile.metadata[region].values[word]);
      const auto pair = [&](int half, int group) { return decode(tile.values[region][half], 4 * word + group); };
      const uint4 first{pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
      const uint4 second{pair(0, 2), pair(1, 2), pair(0, 3), pair(1, 3)};
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        ptx::mma_sp<T, 0, true, true>(acc[octet], first, b_[octet][i], metadata);
        ptx::mma_sp<T, 1, true, true>(acc[octet], second, b_[octet][i + 1], metadata);
      }
    }
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const float4& c = acc[octet];
      to[octet * kWarpSize + ptx::lane_index()] = {c.x * tile.scales[0], c.y * tile.scales[0], c.z * tile.scales[1],
                                                   c.w * tile.scales[1]};
    }
  }

 private:
  static constexpr int kMmas = Arguments::kWarpDepth / 32;

  // The two values of a group of four columns.
  static __device__ __forceinline__ u32 decode(const uint4& chunk, int group) {
    const int at = group * kBits / 16;
    const u32 word = at == 0 ? chunk.x : at == 1 ? chunk.y : at == 2 ? chunk.z : chunk.w;
    if constexpr (kBits == 8) return ptx::dequant_s8<T>(word >> group % 2 * 16);
    return floats_of_nibbles<T>(__byte_perm(word, word >> 4, 0x4400 + 0x1111 * (group % 4)));
  }

  // Invalid metadata is undefined behaviour in the mma, so it is replaced. A scale of NaN poisons its rows.
  __device__ __forceinline__ void check(Tile& tile, int index, sparse::Fault& fault) const {
    u32 rising = ~0U;
#pragma unroll
    for (int i = 0; i < kLoads * kWords; ++i)
      rising &= layout::rising_bits(tile.metadata[i / kWords].values[i % kWords]);
    const u32 lanes = __ballot_sync(ptx::kFullMask, (~rising & 0x44444444) != 0);
    if (lanes == 0) return;
    u32 invalid = ~0U;
#pragma unroll
    for (int i = kLoads * kWords - 1; i >= 0; --i) {
      u32& word = tile.metadata[i / kWords].values[i % kWords];
      if (layout::is_rising(word)) continue;
      word = layout::kFirstTwo;
      invalid = words_[i / kWords] + i % kWords;
    }
    const sparse::Pattern& pattern = a_.product.pattern;
    if (invalid != ~0U && index * kMmaRows + ptx::lane_index() / 4 < pattern.rows.count)
      fault.note(sparse::kBadIndex, (pattern.rows.first / kMmaRows + index) * slots_ + invalid);
    if ((lanes >> (ptx::lane_index() & ~3) & 15) != 0) tile.scales[0] = tile.scales[1] = float_from_bits(~0U);
  }

  const Arguments& a_;
  int first_column_;
  u32 slots_;
  u32 value_bytes_[kLoads];  // Where the lane's regions start in a row, and in the metadata of a tile.
  u32 words_[kLoads];
  const float* scales_;
  uint4 b_[kOctets][kMmas];
};

// The whole block adds up its warps' sums for the tiles from `first` to `end`.
template <StreamTile kTile>
__device__ __forceinline__ void add_warps(const Arguments& a, int first, int end, int first_column, u32 part) {
  constexpr int kFragments = kTile.columns / 8 * kWarpSize;
  const sparse::Product& p = a.product;
  const auto rows = static_cast<u32>(p.pattern.rows.count);
  __syncthreads();
#pragma unroll 1
  for (u32 item = threadIdx.x; item < (end - first) * kFragments; item += blockDim.x) {
    const u32 top = (first + item / kFragments) * kMmaRows + item % kWarpSize / 4;
    const u32 left = first_column + item % kFragments / kWarpSize * 8 + item % 4 * 2;
    if (left >= p.length) continue;
    AlignedArray<float, 4> sums{};
    const auto* own = reinterpret_cast<const AlignedArray<float, 4>*>(ptx::dynamic_shared()) + item;
    constexpr u32 kSumsBytes = sizeof(sums);
#pragma unroll 4
    for (u32 warp = 0; warp < blockDim.x / kWarpSize; ++warp, own += a.warp_bytes / kSumsBytes) add_to(sums, *own);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 row = top + i / 2 * 8;
      const u32 column = left + i % 2;
      if (row >= rows || column >= p.length) continue;
      if (a.parts > 1) {
        a.partials[(part * static_cast<u32>(p.length) + column) * rows + row] = sums.values[i];
      } else {
        u8* to = p.c.to.data + row * a.output_steps[0] + column * a.output_steps[1];
        store_float(to, p.c.to.dtype, 0, sums.values[i] * p.c.factor_at(0, row, column));
      }
    }
  }
  __syncthreads();
}

template <class Arch, class A, class T, StreamTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Own = Warp<Arch, A, T, kTile>;
  constexpr int kInFlight = kTile.tiles_in_flight;
  const sparse::Product& p = a.product;
  const u32 row_block = blockIdx.x % a.row_blocks;
  const u32 part = blockIdx.x / a.row_blocks % a.parts;
  const auto first_column = static_cast<int>(blockIdx.x / a.row_blocks / a.parts) * kTile.columns;
  const auto begin = static_cast<int>(row_block) * a.block_tiles;
  const int end = min(begin + a.block_tiles, divide_up(static_cast<int>(p.pattern.rows.count), kMmaRows));
  const int warp = ptx::warp_index();
  u8* room = reinterpret_cast<u8*>(ptx::dynamic_shared()) + warp * a.warp_bytes;
  Own own(a, static_cast<int>(part * blockDim.x / kWarpSize + warp) * Arguments::kWarpDepth);
  ptx::griddep_wait<Arch>();

  // Prologue. b comes first, or it would arrive only after all the tiles.
  typename Own::Chunks chunks;
  own.load_b(chunks, first_column);
  typename Own::Tile ring[kInFlight] = {};
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    if (begin + i < end) own.load(ring[i], begin + i);
  }
  own.arrange_b(chunks, room);

  // Mainloop. A round is a multiple of the ring.
  sparse::Fault fault;
#pragma unroll 1
  for (int round = begin; round < end; round += a.tiles_per_round) {
    const int last = min(round + a.tiles_per_round, end);
#pragma unroll 1
    for (int first = round; first < last; first += kInFlight) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int index = first + i;
        if (index >= last) break;
        own.multiply(ring[i], index, reinterpret_cast<float4*>(room) + (index - round) * Own::kOctets * kWarpSize,
                     fault);
        if (index + kInFlight < end) own.load(ring[i], index + kInFlight);
      }
    }
    add_warps<kTile>(a, round, last, first_column, part);
  }
  report_if_any(a.report, fault);
}

}  // namespace spmm_stream

// Adds up the parts of K. A thread takes one output.
namespace add_parts {

using Arguments = StreamArguments;

template <class Arch, class A, class T, BandTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  const sparse::Product& p = a.product;
  const auto rows = static_cast<u32>(p.pattern.rows.count);
  const u32 item = blockIdx.x * kTile.threads() + threadIdx.x;
  const u32 column = item / rows;
  const u32 row = item - column * rows;
  ptx::griddep_launch_and_wait<Arch>();
  if (column >= p.length) return;
  float sum = 0;
#pragma unroll 4
  for (u32 part = 0; part < a.parts; ++part) sum += a.partials[part * p.length * rows + item];
  sparse::Fault unused;  // Only integers overflow.
  p.c.write(0, row, column, {row, column}, sum, unused);
}

}  // namespace add_parts
}  // namespace kernlet::kernels
