#include "plugins/families/sparse/host/slabs.hpp"

#include <algorithm>

namespace kernlet::plugin {
namespace {

using kernels::PackedBands;

// The marks and the counts each take a multiple of this many bands, which aligns the steps.
i64 table_bands(const sparse::Product& p, const PanelShape& panel) {
  return round_up<i64>(divide_up<i64>(panel.rows, p.pattern.vector_length()), 64);
}

}  // namespace

PackedBands slabs_of(const SparseKernel& kernel, const sparse::Product& p) {
  const auto depth = static_cast<int>(p.pattern.columns.count);
  PackedBands packed{};
  packed.zero_row = std::get<kernels::SlabTile>(kernel.tile).rows;
  packed.slab_rows = round_up(divide_up(depth, divide_up(depth, packed.zero_row)), PackedBands::kBoxRows);
  packed.slabs = divide_up(depth, packed.slab_rows);
  return packed;
}

// A panel may hold all of the matrix's entries.
i64 slab_scratch(const SparseKernel& kernel, const sparse::Product& p, const PanelShape& panel) {
  const i64 bands = table_bands(p, panel);
  const i64 steps = slabs_of(kernel, p).first_step(bands, p.pattern.entries.whole) + 2;
  return bands * (1 + PackedBands::kMostSlabs) + steps * PackedBands::step_bytes(kernel.dtype);
}

void launch_slabs(const PanelLaunch& launch) {
  constexpr int kCluster = 2;
  Backend& backend = launch.backend;
  const sparse::Product& p = launch.problem.whole;
  const auto& kernel = backend.kernel<SparseKernel>(launch.kernel);
  kernels::PackArguments packing{p, slabs_of(kernel, p)};
  packing.packed.marks = launch.rest;
  packing.packed.counts = launch.rest + table_bands(p, launch.room);
  packing.packed.steps = packing.packed.counts + table_bands(p, launch.room) * PackedBands::kMostSlabs;
  backend.launch(launch.helper, p.pattern.bands(), &packing, launch.job.stream(), {.use_pdl = true});

  const i64 bytes = arranged_pitch(p.b.dtype, p.length);
  kernels::SlabArguments a{};
  a.b_map = backend.tensor_map(
      {.data = p.b.data, .value_bytes = 1, .rows = p.pattern.columns.count, .columns = bytes, .pitch = p.b.pitch},
      {.rows = PackedBands::kBoxRows});
  a.product = p;
  a.packed = packing.packed;
  a.report = launch.job.report();
  a.band_tiles = divide_up<i64>(p.pattern.bands(), kCluster * std::get<kernels::SlabTile>(kernel.tile).bands());
  a.column_tiles = divide_up<i64>(bytes, kernels::kKTileBytes);
  const i64 tiles = i64{a.band_tiles} * a.column_tiles;
  if (tiles > INT32_MAX) throw Failure{KL_UNSUPPORTED, "the product has too many tiles"};
  a.clusters = std::clamp<i64>(backend.host().multiprocessors / kCluster, 1, tiles);
  backend.launch(launch.kernel, i64{a.clusters} * kCluster, &a, launch.job.stream(), {.use_pdl = true, .cluster = kCluster});
}

}  // namespace kernlet::plugin
