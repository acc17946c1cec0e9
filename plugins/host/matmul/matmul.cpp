// Chooses a matmul kernel, and shares the product out among blocks.
#include <algorithm>
#include <tuple>

#include "plugins/host/operations.hpp"
#include "plugins/host/quantize/decoding.hpp"
#include "plugins/kernels/matmul/arguments.hpp"

namespace kernlet::plugin {
namespace {

using kernels::MatmulArguments;

// A decoded panel of at most this size stays in the L2 cache of the larger GPUs until it has been multiplied.
constexpr i64 kMostPanelBytes = 16 << 20;

MatmulArguments arguments_of(const Job& job) {
  const kl_tensor& x = job.tensor(0);
  const kl_tensor& y = job.tensor(2);
  const kl_tensor& bias = job.tensor(3);
  if (!is_float_dtype(y.dtype) || (bias.dtype != 0 && !is_float_dtype(bias.dtype))) {
    throw Failure{KL_UNSUPPORTED, "it has no matmul for this type of output or bias; install a newer plugin"};
  }
  MatmulArguments a{};
  a.x = x.data;
  a.w = weights_of(job.quantized(1));
  a.y = y.data;
  a.bias = bias.dtype != 0 ? bias.data : nullptr;
  a.tokens = x.shape[0];
  a.rows = y.shape[1];
  a.columns = x.shape[1];
  a.x_stride = x.strides[0];
  a.y_stride = y.strides[0];
  a.y_dtype = y.dtype;
  a.bias_dtype = bias.dtype;
  return a;
}

bool uses_tensor_cores(const Row& row) { return row.accepts != nullptr; }

bool can_take(const Row& row, const MatmulArguments& a) {
  if (!uses_tensor_cores(row)) return true;
  return a.columns <= kernels::kFewRowsMostColumns && is_aligned(a.x, 16) && (a.tokens == 1 || a.x_stride % 8 == 0) &&
         row.accepts(a.w, a.columns);
}

struct Grid {
  i64 token_blocks;
  i64 row_blocks;
};

// Whole waves of blocks, so that every multiprocessor streams the same number of rows.
Grid grid_for(const Row& row, const MatmulArguments& a, i64 multiprocessors) {
  const auto token_blocks = divide_up<i64>(a.tokens, row.tile.tokens);
  const i64 filled = round_up(divide_up<i64>(a.rows, row.tile.rows) * token_blocks, multiprocessors) / token_blocks;
  return {token_blocks, std::min(filled, divide_up<i64>(a.rows, kernels::kSlabRows))};
}

uint32_t choose(const Backend& backend, const Job& job) {
  const MatmulArguments a = arguments_of(job);
  const i64 multiprocessors = backend.host().multiprocessors;
  return choose_kernel(backend, {"matmul", a.w.format, job.tensor(0).dtype, job.call().kernel}, [&](const Row& row) {
    // In order: tensor cores, the longest span, the fewest passes over the weights, the narrowest tile for
    // those, the fewest waves, and the shortest tile for those. A tie goes to the earlier row.
    const Grid grid = grid_for(row, a, multiprocessors);
    const i64 waves = divide_up(grid.token_blocks * grid.row_blocks, multiprocessors);
    const std::tuple cost{-row.span, grid.token_blocks, row.tile.tokens, waves, row.tile.rows};
    return can_take(row, a) ? std::optional(cost) : std::nullopt;
  });
}

void launch(Backend& backend, const Job& job, uint32_t kernel, MatmulArguments a) {
  const Row& row = *backend.rows()[kernel];
  const Grid grid = grid_for(row, a, backend.host().multiprocessors);
  a.token_blocks = static_cast<u32>(grid.token_blocks);
  a.block_rows = static_cast<u32>(a.rows / grid.row_blocks);
  a.taller_blocks = static_cast<u32>(a.rows % grid.row_blocks);
  // Only the tensor-core kernels wait for the one before.
  const bool overlap = uses_tensor_cores(row) && (job.call().flags & KL_CALL_WEIGHTS_READY) != 0;
  backend.launch(kernel, grid.token_blocks * grid.row_blocks, &a, job.call().stream, overlap);
}

// For a dense kernel, the weights are decoded to x's type in the scratch, a panel of rows at a time.
struct Panels {
  explicit Panels(const Job& job)
      : row_bytes(job.tensor(0).shape[1] * bytes_of(job.tensor(0).dtype)),
        rows(std::clamp<i64>(kMostPanelBytes / std::max<i64>(row_bytes, 1), 1, job.tensor(2).shape[1])) {}

  i64 row_bytes;
  i64 rows;
};

uint64_t scratch(const Backend& backend, const Job& job, uint32_t kernel) {
  const Panels panels(job);
  return backend.rows()[kernel]->kind == Kind::kDense ? panels.rows * panels.row_bytes : 0;
}

void run(Backend& backend, const Job& job, uint32_t kernel) {
  const MatmulArguments whole = arguments_of(job);
  if (backend.rows()[kernel]->kind != Kind::kDense) {
    launch(backend, job, kernel, whole);
    return;
  }
  const Panels panels(job);
  for (i64 first = 0; first < whole.rows; first += panels.rows) {
    MatmulArguments a = whole;
    a.rows = std::min(panels.rows, whole.rows - first);
    a.w.parts[kCodes] = job.call().scratch.data;
    a.y = static_cast<u8*>(a.y) + first * bytes_of(a.y_dtype);
    if (a.bias != nullptr) a.bias = static_cast<const u8*>(a.bias) + first * bytes_of(a.bias_dtype);
    if (a.columns > 0) decode_panel(backend, job, whole.w, first, a.rows, job.tensor(0).dtype);
    launch(backend, job, kernel, a);
  }
}

}  // namespace

const Operation kMatmul = {"matmul", 4, choose, run, scratch};

}  // namespace kernlet::plugin
