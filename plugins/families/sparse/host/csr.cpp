#include "plugins/families/sparse/host/csr.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>

namespace kernlet::plugin {
namespace {

using kernels::kWarpSize, kernels::MergeArguments;

i64 knob(const char* name, i64 otherwise) { const char* v = std::getenv(name); return v && atoi(v) ? atoi(v) : otherwise; }

i64 power_of_two(i64 at_least, i64 at_most) { return std::bit_ceil<u64>(std::clamp<i64>(at_least, 1, at_most)); }
int shift_of(i64 power) { return std::countr_zero<u64>(power); }

bool has_chunks(const SparseKernel& kernel) { return std::get<kernels::CsrTile>(kernel.tile).has_chunks; }

// The lanes that would hold a whole row of b.
i64 lanes_in_row(const SparseKernel& kernel, const sparse::Product& p) {
  return has_chunks(kernel) ? divide_up<i64>(sparse::bytes_for(p.b.dtype, p.length), kernels::kChunkBytes) : p.length;
}

i64 sums_bytes(const sparse::Product& p, const PanelShape& panel) {
  return panel.batches * panel.columns * (p.b.dtype == KL_F64 ? 8 : 4);
}

// A run is one tile, unless the partial sums would take too much scratch. Under a memory limit, pieces of one shape
// must need the same scratch, so this takes the rows to be equally full.
i64 merge_runs(const sparse::Product& p, const PanelShape& panel) {
  constexpr i64 kMostBytes = 32'000'000;
  const double items = static_cast<double>(panel.rows) * (1 + mean_entries(p.pattern));
  const i64 tiles = static_cast<i64>(items / static_cast<double>(knob("K_ITEMS", MergeArguments::kTileItems))) + 1;
  const i64 most = std::max<i64>(kMostBytes / (2 * sums_bytes(p, panel) + i64{sizeof(i64)}), 1);
  return divide_up(tiles, divide_up(tiles, most));
}

// Longer runs spread the search for their rows over more entries, but there must be enough to fill the GPU.
i64 sampling_runs(const sparse::Product& p, i64 threads, i64 multiprocessors) {
  constexpr i64 kMostTurns = 8;
  const auto turns = static_cast<i64>(static_cast<double>(p.pattern.rows.count) * mean_entries(p.pattern)) / threads + 1;
  return divide_up(turns, std::clamp<i64>(turns * p.batches / (16 * multiprocessors), 1, kMostTurns));
}

void launch_join(const PanelLaunch& launch, MergeArguments a) {
  constexpr i64 kRowsPerThread = 16;
  const sparse::Product& p = a.product;
  const i64 lanes = power_of_two(p.length, MergeArguments::kJoinedColumns);
  a.group_shift = shift_of(lanes);
  a.slices = static_cast<u32>(divide_up(p.length, lanes));
  const i64 joining = a.heads != nullptr ? p.batches * a.runs * a.slices * kWarpSize : 0;
  const i64 threads = std::max(joining, divide_up(p.pattern.rows.count, kRowsPerThread));
  launch.backend.launch(launch.helper, divide_up<i64>(threads, launch.backend.kernel(launch.helper).threads), &a,
                        launch.job.stream(), {.use_pdl = true});
}

}  // namespace

RowTeams::RowTeams(const SparseKernel& kernel, const sparse::Product& p, i64 multiprocessors) {
  constexpr i64 kResidentThreads = 1024;
  constexpr i64 kLargestTeam = 256;
  const i64 group = has_chunks(kernel) ? kernels::kGroupLanes : 1;
  const i64 in_lane = has_chunks(kernel) ? 1 : kernels::kEntriesInFlight / 2;
  slices = std::max<i64>(divide_up(lanes_in_row(kernel, p), group), 1);
  const i64 tasks = p.batches * slices * p.pattern.rows.count;

  // A team grows until the GPU is full, or an average row takes it one round. SpMV reads whole sectors of the entries.
  const auto useful = static_cast<i64>(mean_entries(p.pattern)) / in_lane;
  const i64 filling = std::max<i64>(multiprocessors * kResidentThreads / tasks, has_chunks(kernel) ? 1 : kWarpSize);
  team = knob("K_TEAM", std::max(power_of_two(std::min(useful, filling), kLargestTeam), group));
  round_entries = team * in_lane;

  // The rows of a large block share more of b, if there are enough blocks to go round.
  threads = kernel.threads;
  while (threads > std::max<i64>(team, 128) && tasks * team < 2 * threads * multiprocessors) threads /= 2;
  threads = std::max(team, knob("K_THREADS", threads));
}

// Narrow slices keep more of b's rows in the L2 cache, since the blocks take one slice after the other.
MergeGroups::MergeGroups(const SparseKernel& kernel, const sparse::Product& p)
    : lanes(knob("K_LANES", power_of_two(lanes_in_row(kernel, p), has_chunks(kernel) ? kernels::kGroupLanes : kWarpSize))),
      slices(divide_up(lanes_in_row(kernel, p), lanes)) {}

i64 merge_scratch(const sparse::Product& p, const PanelShape& panel) {
  return merge_runs(p, panel) * (2 * sums_bytes(p, panel) + i64{sizeof(i64)});
}

void launch_rows(const PanelLaunch& launch) {
  const sparse::Product& p = launch.problem.whole;
  const RowTeams teams(launch.backend.kernel<SparseKernel>(launch.kernel), p, launch.backend.host().multiprocessors);
  const i64 row_blocks = divide_up(p.pattern.rows.count * teams.team, teams.threads);
  const kernels::RowsArguments a{.product = p,
                                 .report = launch.job.report(),
                                 .row_blocks = static_cast<u32>(row_blocks),
                                 .slices = static_cast<u32>(teams.slices),
                                 .team_shift = shift_of(teams.team)};
  const i64 shared_bytes = teams.team > kWarpSize ? teams.threads / kWarpSize * kernels::RowsArguments::kWarpBytes : 0;
  launch.backend.launch(
      launch.kernel, p.batches * teams.slices * row_blocks, &a, launch.job.stream(),
      {.use_pdl = true, .threads = static_cast<u32>(teams.threads), .shared_bytes = static_cast<u32>(shared_bytes)});
}

void launch_runs(const PanelLaunch& launch) {
  const sparse::Product& p = launch.problem.whole;
  const auto& kernel = launch.backend.kernel<SparseKernel>(launch.kernel);
  MergeArguments a{};
  a.product = p;
  a.report = launch.job.report();
  a.slices = 1;
  if (launch.problem.is_sampled) {
    a.runs = static_cast<u32>(sampling_runs(p, kernel.threads, launch.backend.host().multiprocessors));
  } else {
    const MergeGroups groups(kernel, p);
    a.runs = static_cast<u32>(merge_runs(p, launch.room));
    a.slices = static_cast<u32>(groups.slices);
    a.group_shift = shift_of(groups.lanes);
    a.head_rows = reinterpret_cast<i64*>(launch.rest);
    a.heads = launch.rest + a.runs * sizeof(i64);
    a.tails = a.heads + a.runs * sums_bytes(p, launch.room);
  }
  launch.backend.launch(launch.kernel, p.batches * a.slices * a.runs, &a, launch.job.stream(), {.use_pdl = true});
  launch_join(launch, a);
}

}  // namespace kernlet::plugin
