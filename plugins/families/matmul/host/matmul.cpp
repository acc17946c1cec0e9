// Runs the matmul family's operations: brings the chosen kernel its operands, batch by batch and panel by panel.
#include <algorithm>
#include <utility>

#include "plugins/families/matmul/host/choose.hpp"
#include "plugins/families/matmul/host/launch.hpp"
#include "plugins/families/matmul/host/layers.hpp"
#include "plugins/families/matmul/host/warp_tiles.hpp"
#include "plugins/families/quantize/host/decoding.hpp"

namespace kernlet::plugin {
namespace {

using kernels::MatmulArguments;

const u8* advanced(const void* data, i64 bytes) {
  return data != nullptr ? static_cast<const u8*>(data) + bytes : nullptr;
}

constexpr float kUnitOfScaledCopy = 1.0F / (1 << kernels::SplitF32::kTopExponent);

// The scale that ends each row of a copy.
kernels::ScaleGrid scales_after_rows(const u8* rows, i64 pitch) {
  return {.values = reinterpret_cast<const float*>(rows + pitch - kernels::kRowScaleBytes),
          .first_row = 0,
          .block_rows = 1,
          .block_k_tiles = UINT32_MAX,
          .per_row = static_cast<u32>(pitch / sizeof(float))};
}

class MatmulRun {
 public:
  MatmulRun(Backend& backend, const Job& job, const kl_choice& choice)
      : backend_(backend),
        job_(job),
        index_(choice.kernel),
        plan_(state_of<MatmulPlan>(choice)),
        problem_(backend, job) {
    problem_.take_form(plan_.route.form);
  }

  void run() const {
    const MatmulArguments& whole = problem_.whole;
    const Route& route = plan_.route;
    for (i64 token = 0; token < whole.tokens; token += route.batch_tokens) {
      MatmulArguments batch = prepare_batch(token);
      if (!route.has_panels) {
        launch(batch);
        continue;
      }
      for (int expert = 0; expert < whole.experts; expert += route.panel_experts) {
        for (i64 row = 0; row < whole.rows; row += route.panel_rows) {
          MatmulArguments part = prepare_panel(batch, expert, row);
          launch(part);
        }
      }
    }
  }

 private:
  void launch(MatmulArguments& part) const {
    const Route& route = plan_.route;
    if (route.form == XForm::kFp8 || route.form == XForm::kSplit)
      part.columns = round_up<i64>(part.columns, kRunLength);
    const int batch = part.tokens < route.batch_tokens ? 1 : 0;
    const int panel = part.rows < route.panel_rows || part.experts < route.panel_experts ? 1 : 0;
    const Schedule& schedule = plan_.schedules[batch][panel];
    part.vector_stores = can_store_vectors(part);
    if (backend_.kernel<MatmulKernel>(index_).kind == MatmulKind::kWarpTiles) {
      launch_warp_tiles(backend_, job_, index_, problem_, schedule, part, plan_.add_splits,
                        job_.scratch<float>(route.partials_at()));
    } else {
      launch_matmul(backend_, job_, index_, problem_, schedule, part);
    }
  }

  // A thread of align_rows or round_rows writes a chunk of 16 bytes.
  void align_rows(uint32_t kernel, const kernels::CopyArguments& a, const Launch& how = {}) const {
    backend_.launch(kernel, divide_up<i64>(a.rows * a.to_pitch / 16, backend_.kernel(kernel).threads), &a,
                    job_.stream(), how);
  }

  [[nodiscard]] MatmulArguments prepare_batch(i64 first) const {
    const Route& route = plan_.route;
    MatmulArguments a = problem_.whole;
    a.tokens = std::min(route.batch_tokens, a.tokens - first);
    if (problem_.has_experts()) {
      const auto& kernel = backend_.kernel<MatmulKernel>(index_);
      a.tile_list = launch_tile_list(backend_, job_, plan_.list_tiles, problem_, first, a.tokens, kernel);
    }
    a.y = static_cast<u8*>(a.y) + first * a.y_stride * bytes_of(a.y_dtype);
    a.x_scales.first_row = static_cast<u32>(first);
    if (route.input == Route::Input::kAsItIs) return a;

    const i64 size = problem_.value_bytes();
    const i64 from_pitch =
        a.x_stride * (route.input == Route::Input::kConverted ? bytes_of(problem_.given_x_type) : size);
    const kernels::CopyArguments copy{.from = advanced(a.x, first * from_pitch),
                                      .to = job_.scratch(route.list_bytes),
                                      .order = a.w.part<u32>(kColumnOrder),
                                      .report = job_.report(),
                                      .rows = a.tokens,
                                      .columns = a.columns,
                                      .from_pitch = from_pitch,
                                      .to_pitch = route.x_pitch,
                                      .value_bytes = static_cast<int>(size),
                                      .from_dtype = problem_.given_x_type,
                                      .w_format = a.w.format};
    if (problem_.has_scaled_copy()) a.x_scales = scales_after_rows(copy.to, route.x_pitch);
    if (route.form == XForm::kF16) a.scale_factor = kUnitOfScaledCopy;
    if (route.input == Route::Input::kReordered || problem_.has_scaled_copy()) {
      const Launch how{.use_pdl = a.weights_ready,
                       .threads = static_cast<u32>(backend_.kernel(plan_.copy_x).threads),
                       .shared_bytes = static_cast<u32>(route.x_pitch)};  // Only reorder_inputs takes those.
      backend_.launch(plan_.copy_x, a.tokens, &copy, job_.stream(), how);
    } else {
      align_rows(plan_.copy_x, copy, {.use_pdl = route.form == XForm::kBf16 && a.weights_ready});
    }
    a.x = copy.to;
    a.x_stride = route.x_pitch / size;
    return a;
  }

  [[nodiscard]] MatmulArguments prepare_panel(const MatmulArguments& batch, int expert, i64 row) const {
    const Route& route = plan_.route;
    u8* const panel = job_.scratch(route.list_bytes + route.x_bytes);
    MatmulArguments a = batch;
    a.first_expert = expert;
    a.experts = std::min(route.panel_experts, batch.experts - expert);
    a.rows = std::min(route.panel_rows, batch.rows - row);
    a.y = static_cast<u8*>(a.y) + row * bytes_of(a.y_dtype);
    a.bias = advanced(a.bias, (expert * a.bias_stride + row) * bytes_of(a.bias_dtype));
    a.w.parts[kCodes] = panel;
    a.w_pitch = panel_pitch(problem_, a.rows);
    a.w_dtype = problem_.x_type;
    a.w_scales.first_row = static_cast<u32>(expert * batch.rows + row);
    a.weights_ready = false;

    const i64 size = problem_.value_bytes();
    const Window window = a.transposed ? Window{.first_row = expert * a.columns,
                                                .rows = a.experts * a.columns,
                                                .first_column = row,
                                                .columns = a.rows}
                                       : Window{.first_row = expert * batch.rows + row,
                                                .rows = a.experts * a.rows,
                                                .first_column = 0,
                                                .columns = a.columns};
    kernels::CopyArguments copy{.from = panel,
                                .to = panel,
                                .order = nullptr,
                                .report = nullptr,
                                .rows = window.rows,
                                .columns = window.columns,
                                .from_pitch = a.w_pitch,
                                .to_pitch = a.w_pitch,
                                .value_bytes = static_cast<int>(size),
                                .from_dtype = decoded_type(problem_),
                                .w_format = 0,
                                .expert_rows = a.columns};
    if (decodes_panels(problem_)) {
      launch_panel_decoder(backend_, job_, plan_.make_panel, batch.w, window,
                           {.data = panel, .dtype = copy.from_dtype, .stride = a.w_pitch / size});
    } else {
      copy.from = advanced(batch.w.parts[kCodes], window.first_row * batch.w_pitch + window.first_column * size);
      copy.from_pitch = batch.w_pitch;
      copy.from_dtype = batch.w_dtype;
      if (!problem_.has_scaled_panels()) align_rows(plan_.make_panel, copy);
    }
    if (problem_.has_scaled_panels()) scale_panel(copy, a);
    return a;
  }

  void scale_panel(const kernels::CopyArguments& copy, MatmulArguments& a) const {
    const i64 blocks = a.transposed ? a.experts * divide_up<i64>(a.rows, kernels::kWarpSize) : copy.rows;
    backend_.launch(plan_.scale_panel, blocks, &copy, job_.stream(), {.use_pdl = true});
    a.w_scales = scales_after_rows(copy.to, a.w_pitch);
    if (a.transposed) {
      a.w_scales.values = reinterpret_cast<const float*>(copy.to + copy.rows * a.w_pitch);
      a.w_scales.per_row = 1;
    }
    if (plan_.route.form == XForm::kF16) a.scale_factor *= kUnitOfScaledCopy;
  }

  Backend& backend_;
  const Job& job_;
  uint32_t index_;
  MatmulPlan plan_;
  MatmulProblem problem_;
};

void run_matmul(Backend& backend, const Job& job, const kl_choice& choice) { MatmulRun(backend, job, choice).run(); }

struct OutlierPlan {
  uint32_t list_tiles = 0;
};

// The kernel with the fewest tiles of tokens, and among those the shortest.
void choose_add_outliers(const Backend& backend, const Job& job, kl_choice& choice) {
  const MatmulProblem problem(backend, job);
  const Wanted wanted = wanted_for(job, problem.x_type, job[op::AddOutliers::kW].format);
  choice.kernel = choose_kernel<MatmulKernel>(backend, wanted, [&](const MatmulKernel& kernel) {
    return std::optional(std::pair(problem.token_tiles(problem.whole.tokens, kernel.tile.tokens), kernel.tile.tokens));
  });
  choice.scratch_bytes =
      list_bytes(problem, problem.whole.tokens, backend.kernel<MatmulKernel>(choice.kernel).tile.tokens);
  if (problem.has_experts()) store_state(choice, OutlierPlan{.list_tiles = backend.helper("list_tiles")});
}

void add_outliers(Backend& backend, const Job& job, const kl_choice& choice) {
  const auto& kernel = backend.kernel<MatmulKernel>(choice.kernel);
  const MatmulProblem problem(backend, job);
  kernels::OutlierArguments a{
      .matmul = problem.whole, .outliers = job.data<const u32>(op::AddOutliers::kOutliers), .x_dtype = problem.x_type};
  a.matmul.accumulates = true;
  a.matmul.vector_stores = can_store_vectors(a.matmul);
  if (problem.has_experts()) {
    a.matmul.tile_list =
        launch_tile_list(backend, job, state_of<OutlierPlan>(choice).list_tiles, problem, 0, a.matmul.tokens, kernel);
  }
  const Grid grid = set_grid(kernel, problem, a.matmul);
  backend.launch(choice.kernel, grid.token_blocks * grid.row_blocks, &a, job.stream(),
                 {.use_pdl = !problem.has_experts()});
}

}  // namespace

Operations matmul_operations() {
  Operations all = {
      {.name = op::Matmul::kName, .choose = choose_matmul, .run = run_matmul, .key = add_matmul_key},
      {.name = op::AddOutliers::kName, .choose = choose_add_outliers, .run = add_outliers},
      fused_operation(),
  };
  std::ranges::copy(routing_operations(), std::back_inserter(all));
  return all;
}

}  // namespace kernlet::plugin
