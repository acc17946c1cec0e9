// SpMM and SpMV on CSR by the merge path, which takes the same time however the entries are spread over the rows.
//
// A block takes one run of the path and one slice of b's columns. It stages a tile of its run in shared memory, and its
// groups of lanes take equal shares of the tile's entries. A row's sum may then be in parts: those of a tile's groups
// are added through shared memory, and those of several runs by join_runs. Both add in a fixed order.
//
// This kernel only keeps faulty offsets from doing harm. join_runs reports them.
#pragma once

#include "plugins/families/sparse/kernels/csr.cuh"

namespace kernlet::kernels {

// Row r is item r + offsets[r] of the path, and its entries follow it.
struct MergePath {
  sparse::Span entries;
  i64 items;
  i64 run_items;

  __device__ __forceinline__ explicit MergePath(const MergeArguments& a)
      : entries(entries_of_piece(a.product.pattern)),
        items(a.product.pattern.rows.count + entries.end - entries.begin),
        run_items(divide_up<i64>(items, a.runs)) {}

  [[nodiscard]] __device__ __forceinline__ i64 item_of(const sparse::Pattern& pattern, i64 row) const {
    return row + clamped_offset(pattern, row) - entries.begin;
  }
};

namespace spmm_merge {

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
    // A group's sums before its first end of a row, and after its last. The first kWarpSize tails carry the tile before.
    Sums heads[kThreads];
    Sums tails[kWarpSize + kThreads];
    bool has_ended_row[kThreads];
    i64 rows_before[2];
    int empty_rows;
  };

  __device__ __forceinline__ Run(const Arguments& a, Shared& shared)
      : a_(a),
        shared_(shared),
        run_(blockIdx.x % a.runs),
        batch_(blockIdx.x / a.runs / a.slices),
        column_(((i64{blockIdx.x / a.runs % a.slices} << a.group_shift) + (threadIdx.x & (lanes() - 1))) *
                Columns::kCount) {}

  __device__ __forceinline__ void multiply() {
    const MergePath path(a_);
    const i64 begin = lesser(run_ * path.run_items, path.items);
    const i64 end = lesser(begin + path.run_items, path.items);
    const bool is_first_group = threadIdx.x < lanes();
    if (is_first_group) carry() = {};
    if (blockIdx.x == run_ && threadIdx.x == 0) a_.head_rows[run_] = -1;
#pragma unroll 1
    for (i64 first = begin; first < end; first += kItems) {
      const int entries = stage_tile(path, first, lesser(first + kItems, end));
      if (first == begin) head_row_ = base_row_;
      join_groups(sum_entries(entries));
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
    if (const int warp = ptx::warp_index(); warp < 2) {
      const i64 item = warp == 0 ? first_item : end_item;
      const i64 rows = partition_point(pattern.rows.count, [&](i64 row) { return path.item_of(pattern, row) < item; });
      if (ptx::lane_index() == 0) shared_.rows_before[warp] = rows;
    }
    if (threadIdx.x == 0) shared_.empty_rows = 0;
    static_assert(kThreads * kEntriesInFlight == kItems, "a thread clears one round's marks");
    reinterpret_cast<uint4&>(shared_.ended_rows[threadIdx.x]) = {~0U, ~0U, ~0U, ~0U};
    __syncthreads();

    // The clamps change nothing unless the offsets are faulty.
    const i64 first_row = shared_.rows_before[0];
    const auto rows = static_cast<int>(lesser(greater<i64>(shared_.rows_before[1] - first_row, 0), end_item - first_item));
    const i64 first_entry = lesser(path.entries.begin + greater<i64>(first_item - first_row, 0), path.entries.end);
    const auto entries = static_cast<int>(lesser(end_item - first_item - rows, path.entries.end - first_entry));
    base_row_ = first_row - 1;

    PrefetchedEntry<T> loaded[kEntriesInFlight];
    const auto own = [](int turn) { return turn * kThreads + static_cast<int>(threadIdx.x); };
#pragma unroll
    for (int i = 0; i < kEntriesInFlight; ++i)
      loaded[i] = PrefetchedEntry<T>::load(a_.product, batch_, first_entry + own(i), own(i) < entries);

    // Row 0 of the tile began in an earlier one.
#pragma unroll 1
    for (int row = own(0) + (first_row == 0 ? 1 : 0); row <= rows; row += kThreads) {
      const i64 end = clamped_offset(pattern, base_row_ + row + 1) - first_entry;
      if (row > 0 && clamped_offset(pattern, base_row_ + row) - first_entry >= end) {
        empty_row(atomicAdd(&shared_.empty_rows, 1)) = row;
      } else if (end > 0 && end <= entries) {
        reinterpret_cast<short*>(shared_.ended_rows)[end - 1] = static_cast<short>(row);
      }
    }
    sparse::Fault fault;
#pragma unroll
    for (int i = 0; i < kEntriesInFlight; ++i) {
      const CsrEntry<T> entry = loaded[i].checked(pattern, first_entry + own(i), own(i) < entries, fault);
      if (own(i) >= round_up(entries, kEntriesInFlight)) continue;
      reinterpret_cast<int*>(shared_.columns)[own(i)] = entry.column;
      reinterpret_cast<CsrAccumulator<T>*>(shared_.weights)[own(i)] = entry.weight;
    }
    report_if_any(a_.report, fault);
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
    const LaneOutput<Arch, T, kTile> output(a_.product, batch_, column_);
    Sums sums{};
    int first_ended = kNoRow;
#pragma unroll 1
    for (int round = group * share; round < min((group + 1) * share, rounds); ++round) {
      const auto columns = shared_.columns[round];
      typename Columns::Values rows[kEntriesInFlight];
#pragma unroll
      for (int i = 0; i < kEntriesInFlight; ++i) rows[i] = b.load(columns.values[i]);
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
          output.write(base_row_ + ended.values[i], sums);
        }
        sums = {};
      }
    }
    tail_of(threadIdx.x) = sums;
    if (threadIdx.x % lanes() == 0) shared_.has_ended_row[group] = first_ended != kNoRow;
#pragma unroll 1
    for (int i = group; i < shared_.empty_rows; i += groups) output.write(base_row_ + empty_row(i), {});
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

  __device__ __forceinline__ void join_groups(int first_ended) {
    __syncthreads();
    if (first_ended != kNoRow) {
      Sums sums = tails_before(threadIdx.x);
      add_to(sums, shared_.heads[threadIdx.x]);
      if (const i64 row = base_row_ + first_ended; row != head_row_) {
        LaneOutput<Arch, T, kTile>(a_.product, batch_, column_).write(row, sums);
      } else {
        keep(a_.heads, sums);
        if (blockIdx.x == run_ && column_ == 0) a_.head_rows[run_] = row;
      }
    }
    const bool is_first_group = threadIdx.x < lanes();
    const Sums unfinished = is_first_group ? tails_before(kThreads + threadIdx.x) : Sums{};
    __syncthreads();
    if (is_first_group) carry() = unfinished;
  }

  const Arguments& a_;
  Shared& shared_;
  u32 run_;
  u32 batch_;
  i64 column_;
  i64 base_row_ = 0;  // The tile's rows count from this one.
  i64 head_row_ = 0;  // The last row that began before the run.
};

template <class Arch, class A, class T, CsrTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  __shared__ typename Run<Arch, T, kTile>::Shared shared;
  Run<Arch, T, kTile> own(a, shared);
  ptx::griddep_wait<Arch>();
  own.multiply();
}

}  // namespace spmm_merge
}  // namespace kernlet::kernels
