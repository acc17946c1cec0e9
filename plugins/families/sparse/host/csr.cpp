#include "plugins/families/sparse/host/csr.hpp"

#include <algorithm>
#include <bit>

namespace kernlet::plugin {
namespace {

using kernels::kWarpSize, kernels::MergeArguments;

i64 power_of_two(i64 at_least, i64 at_most) {
  return static_cast<i64>(std::bit_ceil<u64>(std::clamp<i64>(at_least, 1, at_most)));
}
int shift_of(i64 power) { return std::countr_zero<u64>(power); }

bool has_chunks(const SparseKernel& kernel) { return std::get<kernels::CsrTile>(kernel.tile).chunks > 0; }

// The lanes that would hold a whole row of b.
i64 lanes_in_row(const SparseKernel& kernel, const sparse::Product& p) {
  return has_chunks(kernel) ? divide_up<i64>(sparse::bytes_for(p.b.dtype, p.length), kernels::kChunkBytes) : p.length;
}

i64 sums_bytes(const sparse::Product& p, const PanelShape& panel) {
  return panel.batches * panel.columns * (p.b.dtype == KL_F64 ? 8 : 4);
}

bool is_plain(const SparseKernel& kernel, const sparse::Product& p) {
  const sparse::Matrices& c = p.c.to;
  return c.dtype == kernel.dtype && !p.c.is_scaled() && !c.by_columns && c.pitch <= UINT32_MAX &&
         (!has_chunks(kernel) || is_arranged(c, false, p.length));
}

i64 items_with(double entries, const sparse::Product& p) {
  return static_cast<i64>(entries * (1 + 1 / std::max(mean_entries(p.pattern), 1.0)));
}

i64 fewest_run_items(const SparseKernel& kernel, const sparse::Product& p) {
  return kernel.kind == SparseKind::kWarpRuns ? items_with(128, p) : MergeArguments::kTileItems;
}

// The warps' runs fill whole waves. Long ones spread the search for their rows over more entries, but on a graph some
// are slower than others, which later waves even out.
i64 run_items_of_warps(const SparseKernel& kernel, const sparse::Product& p, i64 items, i64 multiprocessors) {
  const i64 warps = kernel.threads / kWarpSize;
  const i64 passes = p.batches * p.length;
  const i64 resident_blocks = multiprocessors * kernel.blocks_per_sm;
  const i64 waves = divide_up(items * passes, resident_blocks * warps * items_with(1600, p));
  return std::max(divide_up(items, std::max<i64>(waves * resident_blocks / passes, 1) * warps),
                  fewest_run_items(kernel, p));
}

// Under a memory limit, pieces of one shape must need the same scratch. So this allows for rows that are fuller than
// the average. The runs of a still fuller piece are longer, as are all if the partial sums would take too much room.
i64 most_runs(const SparseKernel& kernel, const sparse::Product& p, const PanelShape& panel) {
  constexpr i64 kMostBytes = 32'000'000;
  const double entries = std::min(4 * static_cast<double>(panel.rows) * mean_entries(p.pattern),
                                  static_cast<double>(p.pattern.entries.whole));
  return std::clamp<i64>(kMostBytes / (2 * sums_bytes(p, panel) + i64{sizeof(i64)}), 1,
                         divide_up(panel.rows + static_cast<i64>(entries), fewest_run_items(kernel, p)));
}

// Longer runs spread the search for their rows over more entries, but there must be enough to fill the GPU.
i64 sampled_run_entries(const sparse::Product& p, i64 in_turn, i64 multiprocessors) {
  constexpr i64 kMostTurns = 8;
  return in_turn *
         std::clamp<i64>(p.pattern.entries.count / in_turn * p.batches / (16 * multiprocessors), 1, kMostTurns);
}

void launch_join(const PanelLaunch& launch, const MergeArguments& a) {
  constexpr i64 kRowsPerThread = 16;
  const sparse::Product& p = a.product;
  const i64 joining = a.heads != nullptr ? p.batches * a.runs * p.length : 0;
  const i64 threads = std::max(joining, divide_up(p.pattern.rows.count, kRowsPerThread));
  launch.backend.launch(launch.helper, divide_up<i64>(threads, launch.backend.kernel(launch.helper).threads), &a,
                        launch.job.stream(), {.use_pdl = true});
}

}  // namespace

RowTeams::RowTeams(const SparseKernel& kernel, const sparse::Product& p, i64 multiprocessors) {
  constexpr i64 kResidentThreads = 1024;
  constexpr i64 kUsualThreads = 256;
  const double mean = mean_entries(p.pattern);
  const i64 group = has_chunks(kernel) ? kernels::kGroupLanes : 1;
  in_lane = has_chunks(kernel) ? 1 : kernels::kEntriesInFlight / 2;
  slices = divide_up(lanes_in_row(kernel, p), group * std::max(std::get<kernels::CsrTile>(kernel.tile).chunks, 1));
  const i64 tasks = p.batches * slices * p.pattern.rows.count;

  // A team grows until one wave fills the GPU, or an average row takes it one round. In SpMV it is also large enough
  // to read whole sectors of a long row's entries.
  i64 filling = multiprocessors * kResidentThreads / tasks;
  if (!has_chunks(kernel)) filling = std::max(filling, std::clamp<i64>(static_cast<i64>(mean) / 8, 2, 16));
  const i64 useful = power_of_two(static_cast<i64>(mean) / in_lane, kUsualThreads);
  team = std::max(std::min<i64>(static_cast<i64>(std::bit_floor<u64>(filling)), useful), group);

  // The rows of a large block share more of b, if they are dense enough to share any.
  const bool shares = mean >= std::max(16.0, 0.01 * static_cast<double>(p.pattern.columns.count));
  const bool fills = 4 * tasks * team >= 3 * multiprocessors * kResidentThreads;
  threads = shares && fills ? kernel.threads : kUsualThreads;
  longest_row = std::max(4 * static_cast<i64>(mean), 8 * team * in_lane);
}

// The blocks take one slice after the other, so narrow ones keep more of b's rows in the L2 cache. If they do not fit
// it anyway, DRAM is faster with wider ones.
MergeGroups::MergeGroups(const SparseKernel& kernel, const sparse::Product& p) {
  constexpr i64 kCachedRows = 250'000;
  const i64 most = kernel.kind == SparseKind::kWarpRuns     ? 1
                   : !has_chunks(kernel)                    ? kWarpSize
                   : p.pattern.columns.count <= kCachedRows ? kernels::kGroupLanes
                                                            : 2 * kernels::kGroupLanes;
  lanes = power_of_two(lanes_in_row(kernel, p), most);
  slices = divide_up(lanes_in_row(kernel, p), lanes);
}

i64 merge_scratch(const SparseKernel& kernel, const sparse::Product& p, const PanelShape& panel) {
  return most_runs(kernel, p, panel) * (2 * sums_bytes(p, panel) + i64{sizeof(i64)});
}

void launch_rows(const PanelLaunch& launch) {
  const sparse::Product& p = launch.problem.whole;
  const auto& kernel = launch.backend.kernel<SparseKernel>(launch.kernel);
  const RowTeams teams(kernel, p, launch.backend.host().multiprocessors);
  const i64 row_blocks = divide_up(p.pattern.rows.count * teams.team, teams.threads);
  const kernels::RowsArguments a{.product = p,
                                 .report = launch.job.report(),
                                 .row_blocks = static_cast<u32>(row_blocks),
                                 .slices = static_cast<u32>(teams.slices),
                                 .longest_row = static_cast<u32>(std::min<i64>(teams.longest_row, INT32_MAX)),
                                 .team_shift = shift_of(teams.team),
                                 .is_plain = is_plain(kernel, p)};
  const i64 shared_bytes = kernels::RowsArguments::shared_bytes(static_cast<int>(teams.threads));
  launch.backend.launch(
      launch.kernel, p.batches * teams.slices * row_blocks, &a, launch.job.stream(),
      {.use_pdl = true, .threads = static_cast<u32>(teams.threads), .shared_bytes = static_cast<u32>(shared_bytes)});
}

void launch_runs(const PanelLaunch& launch) {
  const sparse::Product& p = launch.problem.whole;
  const auto& kernel = launch.backend.kernel<SparseKernel>(launch.kernel);
  const i64 multiprocessors = launch.backend.host().multiprocessors;
  MergeArguments a{};
  a.product = p;
  a.report = launch.job.report();
  a.slices = 1;
  i64 items = p.pattern.entries.count;
  if (launch.problem.is_sampled) {
    const i64 lanes = lanes_in_row(kernel, p) >= i64{2} * kWarpSize ? kWarpSize : kernels::kGroupLanes;
    a.group_shift = shift_of(lanes);
    a.run_items = sampled_run_entries(p, kernel.threads / lanes * kernels::kGroupLanes, multiprocessors);
  } else {
    const MergeGroups groups(kernel, p);
    const i64 most = most_runs(kernel, p, launch.room);
    items += p.pattern.rows.count;
    a.run_items = kernel.kind == SparseKind::kWarpRuns
                      ? std::max(divide_up(items, most), run_items_of_warps(kernel, p, items, multiprocessors))
                      : round_up<i64>(divide_up(items, most), MergeArguments::kTileItems);
    a.slices = static_cast<u32>(groups.slices);
    a.group_shift = shift_of(groups.lanes);
    a.is_plain = is_plain(kernel, p);
    a.head_rows = reinterpret_cast<i64*>(launch.rest);
    a.heads = launch.rest + most * sizeof(i64);
    a.tails = a.heads + most * sums_bytes(p, launch.room);
  }
  const i64 runs = std::max<i64>(divide_up(items, a.run_items), 1);
  a.runs = static_cast<u32>(runs);
  if (p.pattern.rows.count < p.pattern.rows.whole) a.run_items = 0;
  const i64 blocks = kernel.kind == SparseKind::kWarpRuns ? divide_up<i64>(runs, kernel.threads / kWarpSize) : runs;
  launch.backend.launch(launch.kernel, p.batches * a.slices * blocks, &a, launch.job.stream(), {.use_pdl = true});
  launch_join(launch, a);
}

}  // namespace kernlet::plugin
