// SpMM on CSR with a team of threads for each row, for matrices in which no row can be much longer than the others.
//
// A team is one or more groups of lanes, which take turns with the row's entries. The teams of a block go through their
// rows' columns at about the same pace, so they find each other's rows of b in the L1 cache. With one value for each
// lane, a group is one lane and the kernel is SpMV.
#pragma once

#include "plugins/families/sparse/kernels/csr.cuh"

namespace kernlet::kernels::spmm_rows {

using Arguments = RowsArguments;

// A lane loads kOwn of each round's entries, and its group shares them by shuffles.
template <class T, CsrTile kTile, int kLanes>
__device__ __forceinline__ auto sum_own_entries(const sparse::Product& p, u32 batch, const LaneColumns<T, kTile>& b,
                                                sparse::Span span, int team, sparse::Fault& fault) {
  constexpr int kOwn = kLanes == 1 ? kEntriesInFlight / 2 : 1;
  typename LaneColumns<T, kTile>::Sums sums{};
  i64 first = span.begin + (threadIdx.x & (team - 1));
  PrefetchedEntry<T> ahead[kOwn];
  const auto prefetch = [&] {
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      ahead[i] = PrefetchedEntry<T>::load(p, batch, first + i * team, first + i * team < span.end);
  };
  prefetch();
#pragma unroll 1
  while (__any_sync(ptx::kFullMask, first < span.end) != 0) {
    CsrEntry<T> own[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      own[i] = ahead[i].checked(p.pattern, first + i * team, first + i * team < span.end, fault);
    first += kOwn * team;
    prefetch();
    const auto of_group = [](auto value, int lane) {
      return kLanes == 1 ? value : __shfl_sync(ptx::kFullMask, value, lane, kLanes);
    };
    typename LaneColumns<T, kTile>::Values rows[kOwn * kLanes];
#pragma unroll
    for (int i = 0; i < kOwn * kLanes; ++i) rows[i] = b.load(of_group(own[i / kLanes].column, i % kLanes));
#pragma unroll
    for (int i = 0; i < kOwn * kLanes; ++i) add_product(sums, of_group(own[i / kLanes].weight, i % kLanes), rows[i]);
  }
  return sums;
}

template <class Arch, class A, class T, CsrTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Columns = LaneColumns<T, kTile>;
  constexpr int kLanes = kTile.has_chunks ? kGroupLanes : 1;
  auto* of_warps = reinterpret_cast<typename Columns::Sums(*)[kLanes]>(ptx::dynamic_shared());
  const sparse::Product& p = a.product;
  const int team = 1 << a.team_shift;
  const u32 pass = blockIdx.x / a.row_blocks;
  const u32 batch = pass / a.slices;
  const i64 row = (i64{blockIdx.x - pass * a.row_blocks} * blockDim.x + threadIdx.x) >> a.team_shift;
  const i64 column = (i64{pass - batch * a.slices} * kLanes + threadIdx.x % kLanes) * Columns::kCount;
  const Columns b(p.b, batch, column, p.length);
  ptx::griddep_wait<Arch>();

  // Mainloop.
  sparse::Fault fault;
  const bool has_row = row < p.pattern.rows.count;
  const sparse::Span span = has_row ? p.pattern.vectors_of(row, fault) : sparse::Span{};
  const bool has_faulty_offsets = fault.exists();
  auto sums = sum_own_entries<T, kTile, kLanes>(p, batch, b, span, team, fault);

  // Add up the team's groups: those of a warp, and then the warps.
#pragma unroll 1
  for (int distance = kLanes; distance < min(team, kWarpSize); distance *= 2) {
#pragma unroll
    for (auto& sum : sums.values) sum += __shfl_xor_sync(ptx::kFullMask, sum, distance);
  }
  const bool is_leader = (threadIdx.x & (team - 1)) < kLanes;
  if (team > kWarpSize) {
    const int warp = ptx::warp_index();
    if (ptx::lane_index() < kLanes) of_warps[warp][ptx::lane_index()] = sums;
    __syncthreads();
#pragma unroll 1
    for (int later = 1; is_leader && later < team / kWarpSize; ++later)
      add_to(sums, of_warps[warp + later][ptx::lane_index()]);
  }
#pragma unroll
  for (auto& sum : sums.values) sum = has_faulty_offsets ? not_a_number() : sum;
  if (has_row && is_leader) LaneOutput<Arch, T, kTile>(p, batch, column).write(row, sums);
  report_if_any(a.report, fault);
}

}  // namespace kernlet::kernels::spmm_rows
