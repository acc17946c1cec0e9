// The matmul operation: chooses a kernel, and brings it the operands by its route.
#include <algorithm>
#include <utility>

#include "plugins/families/matmul/host/launch.hpp"
#include "plugins/families/matmul/host/operations.hpp"
#include "plugins/families/matmul/host/route.hpp"
#include "plugins/families/quantize/host/decoding.hpp"

namespace kernlet::plugin {
namespace {

using kernels::MatmulArguments;

// A class of kernel, and then its estimate. The general kernel comes last, except that with no tensor cores
// a few tokens do not pay for decoding panels.
using Rank = std::pair<int, double>;
constexpr i64 kFewTokens = 32;

std::optional<Rank> rank_of(const Recipe& recipe, const MatmulKernel& row, const Problem& problem) {
  const std::optional<Route> route = Route::of(row, problem);
  if (!route) return std::nullopt;
  if (row.kind != MatmulKind::kGeneral) return Rank{0, route->cycles};
  if (route->has_panels) return Rank{2, 0};
  return Rank{!recipe.has_tensor_cores && problem.whole.tokens <= kFewTokens ? -1 : 1, 0};
}

// The whole job but its bias, with no more of an address than its alignment.
Choices::Key key_of(const Job& job) {
  Choices::Key key{};
  size_t length = 0;
  const auto add = [&](auto... values) { ((key.at(length++) = values), ...); };
  const auto offset_of = [](const void* data) { return static_cast<i64>(reinterpret_cast<uintptr_t>(data) % 16); };
  for (const kl_tensor* each : {&job.quantized(0).view, &job.quantized(1).view, &job.tensor(2)})
    add(each->shape[0], each->shape[1], each->strides[0], each->dtype, offset_of(each->data));
  for (const kl_quantized* each : {&job.quantized(0), &job.quantized(1)}) {
    i64 offsets = 0;
    for (const kl_buffer& part : each->parts) offsets = offsets * 16 + offset_of(part.data);
    add(each->format, each->flags, each->block_size, each->block_rows, each->scale_dtype, offsets);
  }
  add(job.tensor(4).dtype, job.tensor(4).shape[0], job.second_length(), job.options().flags,
      job.options().most_scratch);
  return key;
}

uint32_t choose(const Backend& backend, const Job& job) {
  const auto cheapest = [&] {
    const Problem problem(backend, job);
    return choose_kernel<MatmulKernel>(
        backend, {"matmul", 0, problem.x_type, job.call().kernel},
        [&](const MatmulKernel& row) { return rank_of(backend.recipe(), row, problem); });
  };
  return job.call().kernel != nullptr ? cheapest() : backend.choices().recall(key_of(job), cheapest);
}

Route route_of(const MatmulKernel& row, const Problem& problem) {
  if (const std::optional<Route> route = Route::of(row, problem)) return *route;
  throw Failure{KL_INTERNAL, std::string(row.name) + " was planned for other operands"};
}

uint64_t scratch(const Backend& backend, const Job& job, uint32_t kernel) {
  return route_of(backend.kernel<MatmulKernel>(kernel), Problem(backend, job)).scratch_bytes();
}

void align_rows(Backend& backend, const Job& job, const kernels::CopyArguments& a) {
  const uint32_t kernel = backend.helper("align_rows");
  backend.launch(kernel, divide_up<i64>(a.rows * a.to_pitch / 16, backend.kernel(kernel).threads), &a,
                 job.call().stream);
}

const u8* advanced(const void* data, i64 bytes) {
  return data != nullptr ? static_cast<const u8*>(data) + bytes : nullptr;
}

MatmulArguments prepare_batch(Backend& backend, const Job& job, const Problem& problem, const Route& route,
                              int tile_tokens, i64 first) {
  MatmulArguments a = problem.whole;
  a.tokens = std::min(route.batch_tokens, a.tokens - first);
  a.tile_list = list_tiles(backend, job, problem, first, a.tokens, tile_tokens);
  a.y = static_cast<u8*>(a.y) + first * a.y_stride * bytes_of(a.y_dtype);
  a.x_scales.first_row = static_cast<u32>(first);
  if (route.input == Route::Input::kAsItIs) return a;
  const i64 size = problem.value_bytes();
  const kernels::CopyArguments copy{.from = advanced(a.x, first * a.x_stride * size),
                                    .to = static_cast<u8*>(job.call().scratch.data) + route.list_bytes,
                                    .order = a.w.part<u32>(kColumnOrder),
                                    .report = job.report(),
                                    .rows = a.tokens,
                                    .row_bytes = a.columns * size,
                                    .from_pitch = a.x_stride * size,
                                    .to_pitch = route.x_pitch};
  if (route.input == Route::Input::kReordered) {
    backend.launch(backend.helper("reorder_inputs"), a.tokens, &copy, job.call().stream, {.use_pdl = a.weights_ready});
  } else {
    align_rows(backend, job, copy);
  }
  a.x = copy.to;
  a.x_stride = route.x_pitch / size;
  return a;
}

MatmulArguments prepare_panel(Backend& backend, const Job& job, const Problem& problem, const Route& route,
                              const MatmulArguments& batch, int expert, i64 row) {
  MatmulArguments a = batch;
  a.first_expert = expert;
  a.experts = std::min(route.panel_experts, batch.experts - expert);
  a.rows = std::min(route.panel_rows, batch.rows - row);
  a.y = static_cast<u8*>(a.y) + row * bytes_of(a.y_dtype);
  a.bias = advanced(a.bias, (expert * a.bias_stride + row) * bytes_of(a.bias_dtype));
  a.w.parts[kCodes] = static_cast<u8*>(job.call().scratch.data) + route.list_bytes + route.x_bytes;
  a.w_pitch = panel_pitch(problem, a.rows);
  a.w_dtype = problem.x_type;
  a.w_scales.first_row = static_cast<u32>(expert * batch.rows + row);
  a.weights_ready = false;

  const i64 size = problem.value_bytes();
  const Window window = a.transposed ? Window{expert * a.columns, a.experts * a.columns, row, a.rows}
                                     : Window{expert * batch.rows + row, a.experts * a.rows, 0, a.columns};
  if (batch.w.format != kDenseFormat && !problem.is_scaled()) {
    decode_window(backend, job, batch.w, window, a.w.parts[kCodes], a.w_dtype, a.w_pitch / size);
  } else {
    align_rows(backend, job,
               {advanced(batch.w.parts[kCodes], window.first_row * batch.w_pitch + window.first_column * size),
                a.w.part<u8>(kCodes), nullptr, nullptr, window.rows, window.columns * size, batch.w_pitch, a.w_pitch});
  }
  return a;
}

void run(Backend& backend, const Job& job, uint32_t kernel) {
  const MatmulKernel& row = backend.kernel<MatmulKernel>(kernel);
  const Problem problem(backend, job);
  const Route route = route_of(row, problem);
  const MatmulArguments& whole = problem.whole;
  for (i64 token = 0; token < whole.tokens; token += route.batch_tokens) {
    const MatmulArguments batch = prepare_batch(backend, job, problem, route, row.tile.tokens, token);
    for (int expert = 0; expert < whole.experts; expert += route.panel_experts) {
      for (i64 first = 0; first < whole.rows; first += route.panel_rows) {
        launch_product(backend, job, kernel, problem,
                       route.has_panels ? prepare_panel(backend, job, problem, route, batch, expert, first) : batch);
      }
    }
  }
}

// Its operands are those of a product that accumulates, and then the outliers.
uint32_t choose_for_outliers(const Backend& backend, const Job& job) {
  const Problem problem(backend, job);
  return choose_kernel<MatmulKernel>(backend,
                                     {"add_outliers", job.quantized(1).format, problem.x_type, job.call().kernel},
                                     [&](const MatmulKernel& row) {
                                       const i64 tiles = problem.token_tiles(problem.whole.tokens, row.tile.tokens);
                                       return std::optional(std::pair(tiles, row.tile.tokens));
                                     });
}

uint64_t scratch_for_outliers(const Backend& backend, const Job& job, uint32_t kernel) {
  const Problem problem(backend, job);
  return list_bytes(problem, problem.whole.tokens, backend.kernel<MatmulKernel>(kernel).tile.tokens);
}

void add_outliers(Backend& backend, const Job& job, uint32_t kernel) {
  const MatmulKernel& row = backend.kernel<MatmulKernel>(kernel);
  const Problem problem(backend, job);
  kernels::OutlierArguments a{problem.whole, static_cast<const u32*>(job.tensor(5).data), problem.x_type};
  a.product.accumulates = true;
  a.product.tile_list = list_tiles(backend, job, problem, 0, a.product.tokens, row.tile.tokens);
  const Grid grid = share_out(row, problem, a.product);
  backend.launch(kernel, grid.token_blocks * grid.row_blocks, &a, job.call().stream,
                 {.use_pdl = !problem.has_experts()});
}

}  // namespace

const Operation kMatmul = {"matmul", 5, choose, run, scratch, Options::kOfProduct};
const Operation kAddOutliers = {"add_outliers", 6, choose_for_outliers, add_outliers, scratch_for_outliers};

}  // namespace kernlet::plugin
