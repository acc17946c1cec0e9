// Shares a product out among blocks.
#include "plugins/host/matmul/launch.hpp"

#include <algorithm>

namespace kernlet::plugin {

// Whole waves of blocks, so that every multiprocessor streams the same number of rows.
Grid grid_for(const Row& row, const kernels::MatmulArguments& a, i64 multiprocessors) {
  const auto token_blocks = divide_up<i64>(a.tokens, row.tile.tokens);
  const auto fewest = divide_up<i64>(a.rows, row.tile.rows);
  if (row.kind == Kind::kWarpTiles) return {token_blocks, fewest};  // A shorter tile would take as long.
  const i64 filled = round_up(fewest * token_blocks, multiprocessors) / token_blocks;
  return {token_blocks, std::min(filled, divide_up<i64>(a.rows, kernels::kSlabRows))};
}

void launch_parts(Backend& backend, const Job& job, uint32_t kernel, const kernels::MatmulArguments& product) {
  kernels::MatmulArguments a = product;
  const Row& row = *backend.rows()[kernel];
  const Grid grid = grid_for(row, a, backend.host().multiprocessors);
  a.token_blocks = static_cast<u32>(grid.token_blocks);
  a.block_rows = static_cast<u32>(a.rows / grid.row_blocks);
  a.taller_blocks = static_cast<u32>(a.rows % grid.row_blocks);
  // The others do not wait for the kernel before.
  const bool overlap = row.kind == Kind::kFewRows && (job.call().flags & KL_CALL_WEIGHTS_READY) != 0;
  backend.launch(kernel, grid.token_blocks * grid.row_blocks, &a, job.call().stream, overlap);
}

void launch_tiles(Backend& backend, const Job& job, uint32_t kernel, const kernels::MatmulArguments& product) {
  const kernels::Tile& tile = backend.rows()[kernel]->tile;
  // The stride of a single row is free, but must still be one that the copy engine takes.
  const auto stride_of = [&](i64 stride, i64 columns) {
    return product.tokens == 1 ? round_up<i64>(columns, 8) : stride;
  };
  kernels::TilesArguments a{};
  a.product = product;
  a.token_tiles = static_cast<u32>(divide_up<i64>(product.tokens, tile.tokens));
  a.row_tiles = static_cast<u32>(divide_up(product.rows, i64{tile.rows} * tile.cluster));
  a.x = backend.map_matrix(product.x, product.tokens, product.columns, stride_of(product.x_stride, product.columns),
                           tile.tokens / tile.cluster);
  a.w = backend.map_matrix(product.w.parts[kCodes], product.rows, product.columns, product.columns, tile.rows);
  const i64 y_stride = stride_of(product.y_stride, product.rows);
  // The engine writes whole pieces of 16 bytes.
  a.maps_y = product.y_dtype == job.tensor(0).dtype && is_aligned(product.y, 16) && y_stride % 8 == 0 &&
             product.rows % 8 == 0 && y_stride <= kernels::kLargestMapStride;
  if (a.maps_y)
    a.y = backend.map_matrix(product.y, product.tokens, product.rows, y_stride, kernels::output_tokens(tile));
  const i64 clusters =
      std::clamp<i64>(backend.host().multiprocessors / tile.cluster, 1, i64{a.token_tiles} * a.row_tiles);
  // It reads nothing before it has waited for the kernel that decodes.
  backend.launch(kernel, clusters * tile.cluster, &a, job.call().stream, true);
}

}  // namespace kernlet::plugin
