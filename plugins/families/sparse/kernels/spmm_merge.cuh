// SpMM on CSR by the merge path, which takes the same time however the entries are spread over the rows.
//
// A block takes one run of the path and one slice of b's columns. It stages a tile of its run in shared memory, and its
// groups of lanes take equal shares of the tile's entries. A row's sum may then be in parts: those of a tile's groups
// are added through shared memory, and those of several runs by join_runs. Both add in a fixed order.
//
// This kernel only keeps faulty offsets from doing harm. join_runs reports them.
#pragma once

#include "plugins/families/sparse/kernels/csr.cuh"

namespace kernlet::kernels::spmm_merge {

using Arguments = MergeArguments;

template <class Arch, class T, CsrTile kTile>
class Run {
 public:
  using Columns = LaneColumns<T, kTile>;
  using Sums = typename Columns::Sums;
  static constexpr int kItems = Arguments::kTileItems;
  static constexpr int kThreads = kTile.threads();
  static constexpr short kNoRow = -1;

  struct Shared {
    // The entries are at the front, padded to whole rounds. `columns` lists the empty rows from its back.
    AlignedArray<int, kEntriesInFlight> columns[kItems / kEntriesInFlight + 1];
    AlignedArray<CsrAccumulator<T>, kEntriesInFlight> weights[kItems / kEntriesInFlight];
    AlignedArray<short, kEntriesInFlight> ended_rows[kItems / kEntriesInFlight];  // The row that an entry ends.
    // A group's sums before its first end of a row, and after its last. The first kWarpSize tails carry the tile
    // before.
    Sums heads[kThreads];
    Sums tails[kWarpSize + kThreads];
    bool has_ended_row[kThreads];
    PathPart tile;
    int empty_rows;
  };

  __device__ __forceinline__ Run(const Arguments& a, Shared& shared)
      : a_(a),
        shared_(shared),
        run_(blockIdx.x % a.runs),
        batch_(blockIdx.x / a.runs / a.slices),
        column_((((blockIdx.x / a.runs % a.slices) << a.group_shift) + (threadIdx.x & (lanes() - 1))) *
                Columns::kCount) {}

  __device__ __forceinline__ void multiply() {
    const MergePath path(a_);
    const auto [begin, end] = path.items_of(run_);
    const bool is_first_group = threadIdx.x < lanes();
    if (is_first_group) carry() = {};
    if (blockIdx.x == run_ && threadIdx.x == 0) a_.head_rows[run_] = -1;
#pragma unroll 1
    for (i64 first = begin; first < end; first += kItems) {
      const int entries = stage_tile(path, first, lesser(first + kItems, end));
      if (first == begin) head_row_ = base_row_;
      join_groups(sum_entries(entries), entries);
    }
    if (is_first_group) keep(a_.tails, carry());
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int lanes() const { return 1 << a_.group_shift; }
  [[nodiscard]] __device__ __forceinline__ Sums& tail_of(int thread) const { return shared_.tails[kWarpSize + thread]; }
  [[nodiscard]] __device__ __forceinline__ Sums& carry() const { return tail_of(threadIdx.x % lanes() - lanes()); }
  [[nodiscard]] __device__ __forceinline__ int& empty_row(int index) const {
    return reinterpret_cast<int*>(shared_.columns)[kItems + kEntriesInFlight - 1 - index];
  }

  // Stores partial sums for join_runs.
  __device__ __forceinline__ void keep(u8* among, const Sums& sums) const {
    const i64 length = a_.product.length;
    auto* to = reinterpret_cast<CsrAccumulator<T>*>(among) + (i64{batch_} * a_.runs + run_) * length + column_;
#pragma unroll
    for (int i = 0; i < Columns::kCount; ++i) {
      if (column_ + i < length) to[i] = sums.values[i];
    }
  }

  // Returns the number of the tile's entries.
  __device__ __forceinline__ int stage_tile(const MergePath& path, i64 first_item, i64 end_item) {
    const sparse::Pattern& pattern = a_.product.pattern;
    if (ptx::warp_index() == 0) {
      const PathPart found = path.part(pattern, first_item, end_item);
      if (threadIdx.x == 0) shared_.tile = found;
    }
    if (threadIdx.x == 0) shared_.empty_rows = 0;
    static_assert(kThreads * kEntriesInFlight == kItems, "a thread clears one round's marks");
    reinterpret_cast<uint4&>(shared_.ended_rows[threadIdx.x]) = {~0U, ~0U, ~0U, ~0U};
    __syncthreads();

    const PathPart tile = shared_.tile;
    const auto entries = static_cast<int>(tile.entries);
    const auto thread = static_cast<int>(threadIdx.x);
    base_row_ = static_cast<int>(tile.first_row) - 1;
    LaneEntries<T, kEntriesInFlight> own;
    own.load(a_.product, reinterpret_cast<const T*>(a_.product.a.line(batch_, 0)), tile.first_entry + thread,
             entries - thread, kThreads);

    // Row 0 of the tile began in an earlier one.
#pragma unroll 1
    for (int row = thread + (tile.first_row == 0 ? 1 : 0); row <= tile.rows; row += kThreads) {
      const int end = offset_from(pattern, base_row_ + row + 1, tile.first_entry, entries + 1);
      if (row > 0 && offset_from(pattern, base_row_ + row, tile.first_entry, entries + 1) >= end) {
        empty_row(atomicAdd(&shared_.empty_rows, 1)) = row;
      } else if (end > 0 && end <= entries) {
        reinterpret_cast<short*>(shared_.ended_rows)[end - 1] = static_cast<short>(row);
      }
    }
    own.check(pattern, a_.report, tile.first_entry + thread, entries - thread, kThreads);
#pragma unroll
    for (int i = 0; i < kEntriesInFlight; ++i) {
      const int at = i * kThreads + thread;
      if (at >= round_up(entries, kEntriesInFlight)) continue;
      reinterpret_cast<int*>(shared_.columns)[at] = at < entries ? static_cast<int>(own.column(i)) : -1;
      reinterpret_cast<CsrAccumulator<T>*>(shared_.weights)[at] = own.weight(i);
    }
    __syncthreads();
    return entries;
  }

  // The mainloop. It writes the rows that lie wholly in the group's share, and returns the first row that ends there.
  __device__ __forceinline__ int sum_entries(int entries) {
    const int groups = kThreads >> a_.group_shift;
    const int group = static_cast<int>(threadIdx.x) >> a_.group_shift;
    const int rounds = divide_up(entries, kEntriesInFlight);
    const int share = divide_up(rounds << a_.group_shift, kThreads);
    const Columns b(a_.product.b, batch_, column_, a_.product.length);
    const LaneOutput<Arch, T, kTile> output(a_, batch_, base_row_, column_);
    Sums sums{};
    int first_ended = kNoRow;
#pragma unroll 1
    for (int round = group * share; round < min((group + 1) * share, rounds); ++round) {
      const auto columns = shared_.columns[round];
      typename Columns::Values rows[kEntriesInFlight];
#pragma unroll
      for (int i = 0; i < kEntriesInFlight; ++i) rows[i] = b.load_or_zero(columns.values[i]);
      const auto weights = shared_.weights[round];
      const auto ended = shared_.ended_rows[round];
#pragma unroll
      for (int i = 0; i < kEntriesInFlight; ++i) {
        add_product(sums, weights.values[i], rows[i]);
        if (ended.values[i] == kNoRow) continue;
        if (first_ended == kNoRow) {
          first_ended = ended.values[i];
          shared_.heads[threadIdx.x] = sums;
        } else {
          output.write(ended.values[i], sums);
        }
        sums = {};
      }
    }
    tail_of(threadIdx.x) = sums;
    if (threadIdx.x % lanes() == 0) shared_.has_ended_row[group] = first_ended != kNoRow;
#pragma unroll 1
    for (int i = group; i < shared_.empty_rows; i += groups) output.write(empty_row(i), {});
    return first_ended;
  }

  // The tails of the groups before `thread`'s, back to the last end of a row.
  [[nodiscard]] __device__ __forceinline__ Sums tails_before(int thread) const {
    Sums sums{};
    do {
      thread -= lanes();
      add_to(sums, tail_of(thread));
    } while (thread >= 0 && !shared_.has_ended_row[thread >> a_.group_shift]);
    return sums;
  }

  __device__ __forceinline__ void join_groups(int first_ended, int entries) {
    __syncthreads();
    if (first_ended != kNoRow) {
      Sums sums = tails_before(threadIdx.x);
      add_to(sums, shared_.heads[threadIdx.x]);
      if (const int row = base_row_ + first_ended; row != head_row_) {
        LaneOutput<Arch, T, kTile>(a_, batch_, 0, column_).write(row, sums);
      } else {
        keep(a_.heads, sums);
        if (blockIdx.x == run_ && column_ == 0) a_.head_rows[run_] = row;
      }
    }
    const bool is_first_group = threadIdx.x < lanes();
    const Sums unfinished =
        is_first_group
            ? tails_before(min(divide_up(entries, kEntriesInFlight) << a_.group_shift, kThreads) + threadIdx.x)
            : Sums{};
    __syncthreads();
    if (is_first_group) carry() = unfinished;
  }

  const Arguments& a_;
  Shared& shared_;
  u32 run_;
  u32 batch_;
  u32 column_;
  int base_row_ = 0;  // The tile's rows count from this one.
  int head_row_ = 0;  // The last row that began before the run.
};

template <class Arch, class A, class T, CsrTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  __shared__ typename Run<Arch, T, kTile>::Shared shared;
  Run<Arch, T, kTile> own(a, shared);
  ptx::griddep_wait<Arch>();
  own.multiply();
}

}  // namespace kernlet::kernels::spmm_merge
