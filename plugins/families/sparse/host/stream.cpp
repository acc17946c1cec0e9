#include "plugins/families/sparse/host/stream.hpp"

#include <algorithm>

namespace kernlet::plugin {
namespace {

using kernels::kWarpSize, kernels::StreamArguments;

i64 warps_for(const sparse::Product& p) { return divide_up<i64>(p.pattern.columns.count, StreamArguments::kWarpDepth); }

}  // namespace

i64 stream_parts(const SparseKernel& kernel, const sparse::Product& p) {
  return divide_up<i64>(warps_for(p), kernel.threads / kWarpSize);
}

i64 stream_scratch(const SparseKernel& kernel, const sparse::Product& p, const PanelShape& panel) {
  const i64 parts = stream_parts(kernel, p);
  return parts > 1 ? parts * panel.rows * panel.columns * i64{sizeof(float)} : 0;
}

void launch_stream(const PanelLaunch& launch) {
  constexpr i64 kMostRoundTiles = 8;
  Backend& backend = launch.backend;
  const sparse::Product& p = launch.problem.whole;
  const auto& kernel = backend.kernel<SparseKernel>(launch.kernel);
  const auto& tile = std::get<kernels::StreamTile>(kernel.tile);
  const i64 parts = stream_parts(kernel, p);
  const i64 warps = divide_up(warps_for(p), parts);
  const i64 passes = divide_up<i64>(p.length, tile.columns);

  // The registers hold tile.warps warps on a multiprocessor. Those of one block share its part of the shared memory.
  const i64 resident = tile.warps / warps;
  const i64 tile_bytes = i64{kernels::kMmaRows} * tile.columns * i64{sizeof(float)};
  const i64 fitting = std::min((backend.shared_bytes() / resident - 1024) / warps / tile_bytes, kMostRoundTiles);
  const i64 round = std::max<i64>(fitting / tile.tiles_in_flight, 1) * tile.tiles_in_flight;
  const i64 tiles = divide_up<i64>(p.pattern.rows.count, kernels::kMmaRows);
  const i64 block_tiles =
      divide_up(tiles, std::max<i64>(backend.host().multiprocessors * resident / (parts * passes), 1));
  const i64 row_blocks = divide_up(tiles, block_tiles);
  const i64 size = sparse::bytes_for(p.c.to.dtype, 1);
  const StreamArguments a{
      .product = p,
      .report = launch.job.report(),
      .partials = reinterpret_cast<float*>(launch.rest),
      .output_steps = {p.c.to.by_columns ? size : p.c.to.pitch, p.c.to.by_columns ? p.c.to.pitch : size},
      .row_blocks = static_cast<u32>(row_blocks),
      .parts = static_cast<u32>(parts),
      .tiles_per_round = static_cast<int>(round),
      .warp_bytes = static_cast<int>(std::max<i64>(round * tile_bytes, kernels::kLeastStreamBytes)),
      .block_tiles = static_cast<int>(block_tiles)};
  backend.launch(launch.kernel, passes * parts * row_blocks, &a, launch.job.stream(),
                 {.use_pdl = true,
                  .threads = static_cast<u32>(warps * kWarpSize),
                  .shared_bytes = static_cast<u32>(warps * a.warp_bytes)});
  if (parts > 1) {
    const i64 blocks = divide_up<i64>(p.pattern.rows.count * p.length, backend.kernel(launch.helper).threads);
    backend.launch(launch.helper, blocks, &a, launch.job.stream(), {.use_pdl = true});
  }
}

}  // namespace kernlet::plugin
