#include "plugins/families/matmul/host/few_rows.hpp"

#include <algorithm>
#include <span>
#include <vector>

#include "plugins/families/matmul/host/choose.hpp"

namespace kernlet::plugin {
namespace {

using Fused = op::FusedMatmul;
using kernels::FewRowsArguments;
using kernels::MatmulArguments;
using Products = std::span<const MatmulProblem>;
static_assert(Fused::kMostMatrices == FewRowsArguments::kMostMatrices);

void share_rows(MatmulArguments& a, const Grid& grid) {
  a.token_blocks = static_cast<u32>(grid.token_blocks);
  a.block_rows = static_cast<u32>(a.rows / grid.row_blocks);
  a.taller_blocks = static_cast<u32>(a.rows % grid.row_blocks);
}

MatmulProblem product_of(const Backend& backend, const Job& job, int index) {
  return {backend, job[Fused::kX], job[Fused::w(index)], job[Fused::y(index)], job[Fused::bias(index)]};
}

// A block takes rows of only one matrix.
i64 blocks_of(Products products, i64 height) {
  i64 blocks = 0;
  for (const MatmulProblem& each : products) blocks += divide_up(each.whole.rows, height);
  return blocks;
}

// The rows of one matrix that would take as many waves of blocks as these.
i64 joint_rows(const MatmulKernel& kernel, Products products) {
  return std::max(blocks_of(products, 1), (blocks_of(products, kernel.tile.rows) - 1) * kernel.tile.rows + 1);
}

// The fewest rows for a block that leave the products within those waves.
i64 joint_height(const MatmulKernel& kernel, Products products) {
  const i64 blocks = grid_of(kernel, products[0], products[0].whole.tokens, joint_rows(kernel, products)).row_blocks;
  i64 height = divide_up(blocks_of(products, 1), blocks);
  while (blocks_of(products, height) > blocks) ++height;
  return height;
}

std::optional<double> joint_cycles(const MatmulKernel& kernel, Products products) {
  const auto is_read_directly = [&](const MatmulProblem& each) {
    const std::optional<Route> route = Route::of(kernel, each);
    return route && route->input == Route::Input::kAsItIs && !route->has_panels;
  };
  const i64 tokens = products[0].whole.tokens;
  if (kernel.kind != MatmulKind::kFewRows || tokens > kernel.tile.tokens) return std::nullopt;
  if (!std::ranges::all_of(products, is_read_directly)) return std::nullopt;
  return best_schedule(kernel, products[0], tokens, joint_rows(kernel, products), 1).cycles;
}

}  // namespace

void launch_few_rows(Backend& backend, const Job& job, uint32_t index, const MatmulProblem& problem,
                     const MatmulArguments& part) {
  FewRowsArguments a{.matrices = {part}};
  const Grid grid = grid_of(backend.kernel<MatmulKernel>(index), problem, part.tokens, part.rows);
  share_rows(a.matrices[0], grid);
  backend.launch(index, grid.token_blocks * grid.row_blocks, &a, job.stream(), {.use_pdl = part.weights_ready});
}

bool choose_fused_few_rows(const Backend& backend, const Job& job, kl_choice& choice) {
  if (job.options<Fused>().has_gate || job[Fused::kIndices].dtype != 0) return false;
  const GpuModel gpu(backend);
  std::vector<MatmulProblem> products;
  for (int i = 0; i < job.options<Fused>().matrices; ++i) {
    MatmulProblem& each = products.emplace_back(product_of(backend, job, i));
    if (each.whole.rows == 0 || each.whole.rows >= kLongestAxis / Fused::kMostMatrices) return false;
    const Weights& first = products[0].whole.w;
    if (each.whole.w.block_columns != first.block_columns || each.whole.w.has(kNested) != first.has(kNested))
      return false;
    each.gpu = &gpu;
  }
  const auto cycles = [&](const MatmulKernel& kernel) { return joint_cycles(kernel, products); };
  const Wanted wanted{.operation = op::Matmul::kName, .dtype = products[0].x_type};
  const std::optional<uint32_t> index = cheapest_kernel<MatmulKernel>(backend, wanted, cycles);
  if (!index) return false;
  const auto& kernel = backend.kernel<MatmulKernel>(*index);
  double separate = 0;
  for (const MatmulProblem& each : products) separate += fastest_cycles(each);
  if (cycles(kernel) > separate) return false;
  choice.kernel = *index;
  store_state(choice, joint_height(kernel, products));
  return true;
}

void launch_fused_few_rows(Backend& backend, const Job& job, const kl_choice& choice) {
  FewRowsArguments a;
  u32 blocks = 0;
  for (int i = 0; i < job.options<Fused>().matrices; ++i) {
    a.matrices[i] = product_of(backend, job, i).whole;
    const Grid grid{1, divide_up(a.matrices[i].rows, state_of<i64>(choice))};
    share_rows(a.matrices[i], grid);
    a.first_blocks[i] = blocks;
    blocks += static_cast<u32>(grid.row_blocks);
  }
  const bool weights_ready = (job.call().flags & KL_CALL_WEIGHTS_READY) != 0;
  backend.launch(choice.kernel, blocks, &a, job.stream(), {.use_pdl = weights_ready});
}

}  // namespace kernlet::plugin
