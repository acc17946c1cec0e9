// SpMM on CSR with a team of threads for each row, for matrices of at most some ten thousand columns.
//
// A team is one or more groups of lanes, which take turns with the row's entries. The teams of a block go through their
// rows' columns at about the same pace, so they find each other's rows of b in the L1 cache. With one value for each
// lane, a group is one lane and the kernel is SpMV. Rows that are far longer than the average are put off, and the
// whole block then takes each as one team.
//
// Small products are bound by this kernel's instructions, so it counts in 32 bits. It only notices a fault, and leaves
// it to report_row to find.
#pragma once

#include "plugins/families/sparse/kernels/csr.cuh"

namespace kernlet::kernels::spmm_rows {

using Arguments = RowsArguments;

__device__ __noinline__ void report_row(const Arguments& a, u32 row) {
  const sparse::Pattern& pattern = a.product.pattern;
  sparse::Fault fault;
  const sparse::Span span = pattern.vectors_of(row, fault);
#pragma unroll 1
  for (i64 entry = span.begin; entry < span.end; ++entry)
    static_cast<void>(pattern.checked_column(entry, pattern.index_of(entry), fault));
  report_if_any(a.report, fault);
}

template <class Arch, class T, CsrTile kTile>
class Lane {
 public:
  using Columns = LaneColumns<T, kTile>;
  static constexpr int kLanes = kTile.chunks > 0 ? kGroupLanes : 1;
  static constexpr int kChunks = greater(kTile.chunks, 1);
  static constexpr int kChunkColumns = kLanes * Columns::kCount;  // From one of a lane's chunks to its next.
  using Sums = typename Columns::Sums[kChunks];

  __device__ __forceinline__ Lane(const Arguments& a, u32 batch, u32 column, int team)
      : p_(a.product),
        b_(p_.b, batch, column, p_.length),
        values_(reinterpret_cast<const T*>(p_.a.line(batch, 0))),
        later_bytes_(column + kChunkColumns < p_.length ? kLanes * kChunkBytes : 0),
        team_(team) {}

  // Returns false, and adds nothing, if the row has more than `longest` entries.
  __device__ __forceinline__ bool add_row(Sums& sums, u32 row, bool exists, u32 longest) {
    if (exists) find_entries(row);
    const bool is_taken = end_ - next_ <= longest;
    if (!is_taken) end_ = next_;
    next_ += threadIdx.x & (team_ - 1);
    prefetch();
    // While every lane has all of its entries, nothing needs a predicate.
#pragma unroll 1
    while (__all_sync(ptx::kFullMask, next_ + (kOwn - 1) * team_ < end_) != 0) add_round<true>(sums);
#pragma unroll 1
    while (__any_sync(ptx::kFullMask, next_ < end_) != 0) add_round<false>(sums);
    return is_taken;
  }

  [[nodiscard]] __device__ __forceinline__ bool has_seen_fault() const { return high_words_ != 0 || is_faulty_; }

 private:
  static constexpr int kOwn = kLanes == 1 ? kEntriesInFlight / 2 : 1;  // The entries that a lane loads in a round.

  // As Pattern::vectors_of.
  __device__ __forceinline__ void find_entries(u32 row) {
    const sparse::Pattern& pattern = p_.pattern;
    const auto first = static_cast<u32>(pattern.entries.first);
    const u32* words = static_cast<const u32*>(pattern.offsets) + (pattern.wide_offsets ? 2 * row : row);
    const u32 begin = words[0];
    const u32 end = words[pattern.wide_offsets ? 2 : 1];
    if (pattern.wide_offsets) high_words_ = words[1] | words[3];
    row += static_cast<u32>(pattern.rows.first);
    is_faulty_ = begin - first > end - first || end - first > static_cast<u32>(pattern.entries.count) ||
                 (row == 0 && begin != 0) ||
                 (row + 1 == static_cast<u32>(pattern.rows.whole) && end != static_cast<u32>(pattern.entries.whole));
    next_ = is_faulty_ ? 0 : begin - first;
    end_ = is_faulty_ ? 0 : end - first;
  }

  __device__ __forceinline__ void prefetch() {
    const bool is_wide = p_.pattern.wide_indices;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const u32 entry = next_ + i * team_;
      const auto* words =
          reinterpret_cast<const u32*>(static_cast<const u8*>(p_.pattern.indices) + u64{entry} * (is_wide ? 8U : 4U));
      ahead_[i] = PrefetchedIndex::load(p_.pattern, words, entry < end_);
      weights_ahead_[i] = entry < end_ ? values_[entry] : T{};
    }
  }

  // The group shares its lanes' entries by shuffles.
  template <bool kIsFull>
  __device__ __forceinline__ void add_round(Sums& sums) {
    const auto last_column = static_cast<u32>(p_.pattern.columns.whole) - 1;
    u32 columns[kOwn];
    CsrAccumulator<T> weights[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      columns[i] = min(ahead_[i].low, last_column);
      high_words_ |= ahead_[i].high | (columns[i] ^ ahead_[i].low);
      weights[i] = widened(weights_ahead_[i]);
    }
    const auto left = static_cast<int>(end_ - (next_ - threadIdx.x % kLanes));
    const auto exists = [&](int i) { return kIsFull || (kLanes == 1 ? i * team_ : i) < left; };
    const auto of_group = [](const auto& own, int i) {
      return kLanes == 1 ? own[i / kLanes] : __shfl_sync(ptx::kFullMask, own[0], i, kLanes);
    };
    next_ += kOwn * team_;
    prefetch();

    constexpr int kTogether = kOwn * kLanes / kChunks;
#pragma unroll
    for (int first = 0; first < kOwn * kLanes; first += kTogether) {
      typename Columns::Values rows[kTogether][kChunks];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const u32 column = of_group(columns, first + i);
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk)
          rows[i][chunk] = exists(first + i) ? b_.load(column, chunk * later_bytes_) : typename Columns::Values{};
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const CsrAccumulator<T> weight = of_group(weights, first + i);
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) add_product(sums[chunk], weight, rows[i][chunk]);
      }
    }
  }

  const sparse::Product& p_;
  Columns b_;
  const T* values_;
  int later_bytes_;
  int team_;
  u32 next_ = 0;  // The lane's first entry in the next round.
  u32 end_ = 0;
  PrefetchedIndex ahead_[kOwn];
  T weights_ahead_[kOwn];
  u32 high_words_ = 0;  // Any bits that sound offsets and indices lack.
  bool is_faulty_ = false;
};

// Adds up a team's groups, in its first: those of a warp, and then the warps.
template <int kLanes, class Sums>
__device__ __forceinline__ void add_up_team(Sums& sums, int team) {
#pragma unroll
  for (int distance = kLanes; distance < kWarpSize; distance *= 2) {
    if (distance >= team) return;
#pragma unroll
    for (auto& chunk : sums) {
#pragma unroll
      for (auto& sum : chunk.values) sum += __shfl_xor_sync(ptx::kFullMask, sum, distance);
    }
  }
  if (team == kWarpSize) return;
  Sums* own = reinterpret_cast<Sums*>(ptx::dynamic_shared()) + threadIdx.x / kWarpSize * kLanes + ptx::lane_index();
  if (ptx::lane_index() < kLanes) memcpy(*own, sums, sizeof(Sums));
  __syncthreads();
  if ((threadIdx.x & (team - 1)) >= kLanes) return;
#pragma unroll 1
  for (int later = 1; later < team / kWarpSize; ++later) {
#pragma unroll
    for (int chunk = 0; chunk < sizeof(Sums) / sizeof(sums[0]); ++chunk)
      add_to(sums[chunk], own[later * kLanes][chunk]);
  }
}

template <class Arch, class A, class T, CsrTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Own = Lane<Arch, T, kTile>;
  static_assert(Own::kLanes * sizeof(typename Own::Sums) <= Arguments::kWarpBytes, "the warps' sums do not fit");
  auto* long_count = reinterpret_cast<u32*>(ptx::dynamic_shared()) + Arguments::sums_bytes(blockDim.x) / 4;
  auto* long_rows = reinterpret_cast<u16*>(long_count + 1);
  const u32 pass = blockIdx.x / a.row_blocks;
  const u32 batch = pass < a.slices ? 0 : pass / a.slices;
  const u32 first_row = (blockIdx.x - pass * a.row_blocks) * (blockDim.x >> a.team_shift);
  const u32 column =
      (pass - batch * a.slices) * Own::kChunks * Own::kChunkColumns + threadIdx.x % Own::kLanes * Own::Columns::kCount;
  if (threadIdx.x == 0) *long_count = 0;
  __syncthreads();
  ptx::griddep_wait<Arch>();

  // In the first turn each team has a row. Each later turn is for one long row.
  int team = 1 << a.team_shift;
  u32 row = first_row + (threadIdx.x >> a.team_shift);
#pragma unroll 1
  for (u32 turn = 0;; ++turn) {
    Own lane(a, batch, column, team);
    typename Own::Sums sums = {};
    const bool has_row = row < static_cast<u32>(a.product.pattern.rows.count);
    const bool is_taken = lane.add_row(sums, row, has_row, turn == 0 ? a.longest_row : ~0U);
    if (const u32 lanes = __ballot_sync(ptx::kFullMask, lane.has_seen_fault()); lanes != 0) {
      if (lane.has_seen_fault()) report_row(a, row);
      if ((lanes >> (ptx::lane_index() & -Own::kLanes) & ((1 << Own::kLanes) - 1)) != 0)
        memset(sums, 0xFF, sizeof(sums));
    }
    add_up_team<Own::kLanes>(sums, team);
    const u32 member = threadIdx.x & (team - 1);
    if (!is_taken && member == 0) long_rows[atomicAdd(long_count, 1U)] = row - first_row;
    if (is_taken && has_row && member < Own::kLanes) {
#pragma unroll
      for (int chunk = 0; chunk < Own::kChunks; ++chunk)
        LaneOutput<Arch, T, kTile>(a, batch, 0, column + chunk * Own::kChunkColumns).write(row, sums[chunk]);
    }
    __syncthreads();
    if (turn == *long_count) return;
    team = blockDim.x;
    row = first_row + long_rows[turn];
  }
}

}  // namespace kernlet::kernels::spmm_rows
