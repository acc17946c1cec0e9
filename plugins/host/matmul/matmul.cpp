// Chooses a matmul kernel.
#include <algorithm>
#include <tuple>

#include "plugins/host/matmul/launch.hpp"

namespace kernlet::plugin {
namespace {

using kernels::MatmulArguments;

// Above this, decoding once beats decoding again for each 16 tokens.
constexpr i64 kMostTokensToFuse = 96;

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

bool takes_panels(const Row& row) {
  return row.kind == Kind::kDense || row.kind == Kind::kWarpTiles || row.kind == Kind::kTiles;
}
bool uses_tensor_cores(const Row& row) { return row.kind != Kind::kPlain && row.kind != Kind::kDense; }

bool takes_shape(const Row& row, const MatmulArguments& a) {
  if (!uses_tensor_cores(row)) return true;
  if (a.columns > kernels::kMostTensorCoreColumns || (a.tokens > 1 && a.x_stride % 8 != 0)) return false;
  if (row.kind == Kind::kFewRows) return true;
  if (a.columns == 0 || a.columns % 8 != 0) return false;
  // Its coordinates, and the count of a panel's tiles, are 32-bit.
  return row.kind != Kind::kTiles ||
         (a.x_stride <= kernels::kLargestMapStride && a.tokens <= INT32_MAX / 2 &&
          divide_up<i64>(a.tokens, row.tile.tokens) * divide_up<i64>(a.rows, row.tile.rows) <= INT32_MAX);
}

bool can_take(const Row& row, const MatmulArguments& a) {
  return takes_shape(row, a) && (!uses_tensor_cores(row) || is_aligned(a.x, 16)) &&
         (row.kind != Kind::kFewRows || row.accepts(a.w, a.columns));
}

// This sets the scratch, so it must not depend on the pointers. NF4 and FP4 have a fused kernel for every input.
bool allows_panels(const Backend& backend, const Job& job, const MatmulArguments& a) {
  if (a.w.format != Nf4::kId && a.w.format != Fp4::kId) return true;
  return a.tokens > kMostTokensToFuse && std::ranges::any_of(backend.rows(), [&](const Row* row) {
           return takes_panels(*row) && uses_tensor_cores(*row) && row->dtype == job.tensor(0).dtype &&
                  takes_shape(*row, a);
         });
}

uint32_t choose(const Backend& backend, const Job& job) {
  const MatmulArguments a = arguments_of(job);
  const i64 multiprocessors = backend.host().multiprocessors;
  const bool panels = job.call().kernel != nullptr || allows_panels(backend, job, a);
  using Cost = std::tuple<int, i64, i64, int, i64, int>;
  return choose_kernel(backend, {"matmul", a.w.format, job.tensor(0).dtype, job.call().kernel},
                       [&](const Row& row) -> std::optional<Cost> {
                         if ((takes_panels(row) && !panels) || !can_take(row, a)) return std::nullopt;
                         // A tie goes to the earlier row.
                         if (takes_panels(row))
                           return Cost{
                               uses_tensor_cores(row) ? 0 : 3, Panels(row, job, multiprocessors).cost(), 0, 0, 0, 0};
                         // Among fused kernels: the longest span, the fewest passes over the weights, the narrowest
                         // tile for those, the fewest waves, and the shortest tile for those.
                         const int rank = uses_tensor_cores(row) ? 1 : 2;
                         const Grid grid = grid_for(row, a, multiprocessors);
                         const i64 waves = divide_up(grid.token_blocks * grid.row_blocks, multiprocessors);
                         return Cost{rank, -row.span, grid.token_blocks, row.tile.tokens, waves, row.tile.rows};
                       });
}

uint64_t scratch(const Backend& backend, const Job& job, uint32_t kernel) {
  const bool is_forced = job.call().kernel != nullptr;
  const bool panels =
      is_forced ? takes_panels(*backend.rows()[kernel]) : allows_panels(backend, job, arguments_of(job));
  return panels ? Panels::scratch_bytes(job) : 0;
}

void run(Backend& backend, const Job& job, uint32_t kernel) {
  const Row& row = *backend.rows()[kernel];
  if (takes_panels(row)) {
    Panels(row, job, backend.host().multiprocessors).run(backend, job, kernel, arguments_of(job));
  } else {
    launch_parts(backend, job, kernel, arguments_of(job));
  }
}

}  // namespace

const Operation kMatmul = {"matmul", 4, choose, run, scratch};

}  // namespace kernlet::plugin
