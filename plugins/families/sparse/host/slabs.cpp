#include "plugins/families/sparse/host/slabs.hpp"

#include <algorithm>

namespace kernlet::plugin {
namespace {

using kernels::PackedBands;

// The tables each take a multiple of this many bands, which aligns the steps.
i64 table_bands(const sparse::Product& p, const PanelShape& panel) {
  return round_up<i64>(divide_up<i64>(panel.rows, p.pattern.vector_length()), 64);
}

int longest_slab(const SparseKernel& kernel, int stages) {
  const int rows = std::get<kernels::SlabTile>(kernel.tile).rows / stages - PackedBands::kBanks;
  return rows - rows % PackedBands::kBoxRows;
}

}  // namespace

i64 most_slab_depth(const SparseKernel& kernel) { return i64{PackedBands::kMostSlabs} * longest_slab(kernel, 2); }

// Long slabs fill their steps and banks more evenly. With few entries, a third stage gains more by hiding the loads.
PackedBands slabs_of(const SparseKernel& kernel, const sparse::Product& p) {
  constexpr double kDensityForLongSlabs = 0.07;
  const auto depth = static_cast<int>(p.pattern.columns.count);
  const bool is_long = mean_entries(p.pattern) > kDensityForLongSlabs * depth ||
                       depth > PackedBands::kMostSlabs * longest_slab(kernel, 3);
  PackedBands packed{};
  packed.stages = is_long ? 2 : 3;
  packed.slab_rows =
      round_up(divide_up(depth, divide_up(depth, longest_slab(kernel, packed.stages))), PackedBands::kBoxRows);
  packed.slabs = divide_up(depth, packed.slab_rows);
  return packed;
}

// A panel may hold all of the matrix's entries.
i64 slab_scratch(const SparseKernel& kernel, const sparse::Product& p, const PanelShape& panel) {
  const i64 bands = table_bands(p, panel);
  const i64 steps = slabs_of(kernel, p).first_step(bands, p.pattern.entries.whole) + 2;
  return bands * (PackedBands::kMostSlabs + i64{sizeof(u32)}) + steps * PackedBands::step_bytes(kernel.dtype);
}

void launch_slabs(const PanelLaunch& launch) {
  constexpr int kCluster = 2;
  Backend& backend = launch.backend;
  const sparse::Product& p = launch.problem.whole;
  const auto& kernel = backend.kernel<SparseKernel>(launch.kernel);
  kernels::PackArguments packing{p, slabs_of(kernel, p), launch.job.report()};
  const i64 bands = table_bands(p, launch.room);
  packing.packed.counts = launch.rest;
  packing.packed.first_steps = reinterpret_cast<u32*>(packing.packed.counts + bands * PackedBands::kMostSlabs);
  packing.packed.steps = reinterpret_cast<u8*>(packing.packed.first_steps + bands);
  backend.launch(launch.helper, p.pattern.bands(), &packing, launch.job.stream(), {.use_pdl = true});

  const i64 bytes = arranged_pitch(p.b.dtype, p.length);
  kernels::SlabArguments a{};
  a.b_map = backend.tensor_map(
      {.data = p.b.data, .value_bytes = 1, .rows = p.pattern.columns.count, .columns = bytes, .pitch = p.b.pitch},
      {.rows = PackedBands::kBoxRows});
  a.product = p;
  a.packed = packing.packed;
  a.report = launch.job.report();
  a.band_tiles = divide_up<i64>(p.pattern.bands(), i64{kCluster} * std::get<kernels::SlabTile>(kernel.tile).bands());
  a.column_tiles = divide_up<i64>(bytes, kernels::kKTileBytes);
  const i64 tiles = i64{a.band_tiles} * a.column_tiles;
  if (tiles > INT32_MAX) throw Failure{KL_UNSUPPORTED, "the product has too many tiles"};
  a.clusters = std::clamp<i64>(backend.host().multiprocessors / kCluster, 1, tiles);
  backend.launch(launch.kernel, i64{a.clusters} * kCluster, &a, launch.job.stream(),
                 {.use_pdl = true, .cluster = kCluster});
}

}  // namespace kernlet::plugin
