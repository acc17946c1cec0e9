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

  __device__ __forceinline__ Warp(const Arguments& a, int first_column)
      : a_(a),
        first_column_(first_column),
        slots_(static_cast<int>(layout::slots_for(a.product.pattern.columns.whole))) {}

  __device__ __forceinline__ void load(Tile& tile, int index, bool exists) const {
    const sparse::Product& p = a_.product;
    const int g = ptx::lane_index() / 4;
    const auto rows = static_cast<int>(p.pattern.rows.count);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int slot = own_slot(i);
      const bool has_slot = exists && slot < slots_;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = index * kMmaRows + 8 * half + g;
        tile.values[i][half] = {};
        ptx::ld_global_stream_if(tile.values[i][half], p.a.line(0, row) + slot * kBits / 8, has_slot && row < rows);
        if (i == 0) tile.scales[half] = kBits == 4 && exists && row < rows && has_columns() ? p.block_scale(0, row, first_column_ / 2) : 1;
      }
#pragma unroll
      for (u32& word : tile.metadata[i].values) word = layout::kFirstTwo;
      if (has_slot) {
        tile.metadata[i] = *reinterpret_cast<const AlignedArray<u32, kWords>*>(
            static_cast<const u32*>(p.pattern.indices) + word_of(index, i));
      }
    }
  }

  // The same chunk of two neighbouring regions is in the same banks, so every other region swaps its chunks' halves.
  __device__ __forceinline__ void load_b(int first, u8* room) {
    const sparse::Product& p = a_.product;
    const int lane = ptx::lane_index();
    const int own = first_column_ + 8 * lane;
    uint4 chunks[kTile.columns];
#pragma unroll
    for (int i = 0; i < kTile.columns; ++i)
      chunks[i] = ptx::ld_global_v4_or_zero(p.b.line(0, first + i) + 2 * own, first + i < p.length && own < p.pattern.columns.count);
    const bool swaps = 8 * lane / kRegion % 2 != 0;
    const int odd_region = lane % 4 / 2;
    const auto* words = reinterpret_cast<const u32*>(room + lane / 4 * kStreamPitch) + odd_region * kRegion / 2 + lane % 2;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint4& c = chunks[8 * octet + i];
        reinterpret_cast<uint4*>(room + i * kStreamPitch)[lane] = swaps ? uint4{c.z, c.w, c.x, c.y} : c;
      }
      __syncwarp();
#pragma unroll
      for (int mma = 0; mma < kMmas; ++mma) {
        const u32* early = words + mma / (2 * kWords) * 2 * kRegion + mma % (2 * kWords) * 4;
        const u32* late = early + kRegion;
        b_[octet][mma] = {early[2 * odd_region], late[2 * odd_region], early[2 - 2 * odd_region], late[2 - 2 * odd_region]};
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

  [[nodiscard]] __device__ __forceinline__ bool has_columns() const { return first_column_ / 2 < slots_; }
  [[nodiscard]] __device__ __forceinline__ int own_slot(int region) const {
    return (first_column_ + (4 * region + ptx::lane_index() % 4) * kRegion) / 2;
  }
  [[nodiscard]] __device__ __forceinline__ i64 word_of(int index, int region) const {
    const auto slot = static_cast<u32>(own_slot(region));
    return i64{index} * slots_ + (slot / 32 * 32 + ptx::lane_index() / 4 * 4 + slot / 8 % 4);
  }

  // The two values of a group of four columns.
  static __device__ __forceinline__ u32 decode(const uint4& chunk, int group) {
    const int at = group * kBits / 16;
    const u32 word = at == 0 ? chunk.x : at == 1 ? chunk.y : at == 2 ? chunk.z : chunk.w;
    if constexpr (kBits == 8) return ptx::dequant_s8<T>(word >> group % 2 * 16);
    const u32 offset = word ^ 0x88888888;
    return ptx::dequant_u4_minus_8<T>(__byte_perm(offset, offset >> 4, 0x4400 + 0x1111 * (group % 4)));
  }

  // Invalid metadata is undefined behaviour in the mma, so it is replaced. A scale of NaN poisons its rows.
  __device__ __forceinline__ void check(Tile& tile, int index, sparse::Fault& fault) const {
    int invalid = -1;
#pragma unroll
    for (int i = kLoads * kWords - 1; i >= 0; --i) {
      u32& word = tile.metadata[i / kWords].values[i % kWords];
      if (layout::is_rising(word)) continue;
      word = layout::kFirstTwo;
      invalid = i;
    }
    const u32 lanes = __ballot_sync(ptx::kFullMask, invalid >= 0);
    if (lanes == 0) return;
    const sparse::Pattern& pattern = a_.product.pattern;
    if (invalid >= 0 && index * kMmaRows + ptx::lane_index() / 4 < pattern.rows.count)
      fault.note(sparse::kBadIndex, layout::word_of(pattern.rows.first, 0, slots_) + word_of(index, invalid / kWords) + invalid % kWords);
    if ((lanes >> (ptx::lane_index() & ~3) & 15) != 0) tile.scales[0] = tile.scales[1] = float_from_bits(~0U);
  }

  const Arguments& a_;
  int first_column_;
  int slots_;
  uint4 b_[kOctets][kMmas];
};

// The whole block adds up its warps' sums for the tiles from `first` to `end`.
template <StreamTile kTile>
__device__ __forceinline__ void add_warps(const Arguments& a, int first, int end, int first_column, u32 part) {
  constexpr int kSums = kMmaRows * kTile.columns;
  const sparse::Product& p = a.product;
  sparse::Fault unused;  // Only integers overflow.
  __syncthreads();
#pragma unroll 1
  for (int item = threadIdx.x; item < (end - first) * kSums; item += blockDim.x) {
    const int lane = item / 4 % kWarpSize;
    const int row = (first + item / kSums) * kMmaRows + item / 2 % 2 * 8 + lane / 4;
    const int column = first_column + item % kSums / 128 * 8 + lane % 4 * 2 + item % 2;
    if (row >= p.pattern.rows.count || column >= p.length) continue;
    float sum = 0;
#pragma unroll 4
    for (int warp = 0; warp < blockDim.x / kWarpSize; ++warp)
      sum += reinterpret_cast<const float*>(ptx::dynamic_shared())[warp * a.warp_bytes / 4 + item];
    if (a.parts == 1) {
      p.c.write(0, row, column, {row, column}, sum, unused);
    } else {
      a.partials[(part * p.length + column) * p.pattern.rows.count + row] = sum;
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
  const u64 tiles = divide_up<i64>(p.pattern.rows.count, kMmaRows);
  const auto begin = static_cast<int>(tiles * row_block / a.row_blocks);
  const auto end = static_cast<int>(tiles * (row_block + 1) / a.row_blocks);
  const int warp = ptx::warp_index();
  u8* room = reinterpret_cast<u8*>(ptx::dynamic_shared()) + warp * a.warp_bytes;
  Own own(a, static_cast<int>(part * blockDim.x / kWarpSize + warp) * Arguments::kWarpDepth);
  ptx::griddep_wait<Arch>();

  // Prologue. The L2 cache fetches the block's first tiles while b comes.
  typename Own::Tile ring[kInFlight];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) own.load(ring[i], begin + i, begin + i < end);
  if (const int index = begin + kInFlight + warp; warp < a.prefetched_tiles && index < end && ptx::lane_index() == 0) {
    const i64 slots = layout::slots_for(p.pattern.columns.whole);
    const i64 rows = lesser<i64>(kMmaRows, p.pattern.rows.count - index * kMmaRows);
    ptx::cp_async_bulk_prefetch_l2<Arch>(p.a.line(0, index * kMmaRows), rows * p.a.pitch);
    ptx::cp_async_bulk_prefetch_l2<Arch>(static_cast<const u8*>(p.pattern.indices) + 4 * index * slots, 4 * slots);
  }
  own.load_b(first_column, room);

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
        own.multiply(ring[i], index, reinterpret_cast<float4*>(room) + (index - round) * Own::kOctets * kWarpSize, fault);
        own.load(ring[i], index + kInFlight, index + kInFlight < end);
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
