#include "plugins/families/matmul/host/route.hpp"

#include <algorithm>
#include <cmath>

#include "plugins/families/matmul/host/gemv.hpp"

namespace kernlet::plugin {
namespace {

constexpr i64 kScratchAlignment = 256;

i64 room_left(const MatmulKernel& kernel, const MatmulProblem& problem, const Route& route) {
  const i64 most = problem.most_scratch() - (kernel.kind == MatmulKind::kWarpTiles ? problem.most_partial_bytes() : 0);
  return std::max(most - route.list_bytes - route.x_bytes, most / 4);
}

bool can_read(const MatmulKernel& kernel, const void* data, i64 pitch) {
  return has_aligned_rows(data, pitch) &&
         pitch <= (kernel.kind == MatmulKind::kWarpTiles ? UINT32_MAX : kLargestTmaPitch);
}

bool has_format(const MatmulKernel& kernel, int format) { return (kernel.formats >> format & 1) != 0; }

// Whether the kernel's arithmetic is right for the product, whatever the operands' layout.
bool is_suitable(const MatmulKernel& kernel, const MatmulProblem& problem) {
  const kernels::MatmulArguments& a = problem.whole;
  if (kernel.kind != MatmulKind::kGeneral && a.columns == 0) return false;
  if (problem.forced_split_k > most_split_k(kernel, problem)) return false;
  if (problem.form == XForm::kF16) {
    if (kernel.kind != MatmulKind::kWarpTiles) return false;
  } else if (kernel.form != (problem.has_scaled_copy() ? problem.form : XForm::kAsGiven)) {
    return false;
  }
  const bool is_converted = problem.form != XForm::kAsGiven;
  const bool takes_f32 =
      kernel.kind == MatmulKind::kGeneral || kernel.kind == MatmulKind::kGemv || kernel.kind == MatmulKind::kDots;
  if (is_converted && takes_f32) return false;
  if (kernel.kind == MatmulKind::kDots && kernel.weights == Takes::kPlain)
    return a.w.format == kDenseFormat && !a.transposed && kernel.accepts(a);
  if (kernel.weights == Takes::kEither) return true;
  if (kernel.weights != Takes::kPacked) {
    const bool has_other_type = a.w.format == kDenseFormat && a.w_dtype != problem.x_type && !problem.has_scaled_copy();
    return !has_other_type && a.transposed == (kernel.weights == Takes::kTransposed);
  }
  if (!has_format(kernel, a.w.format) || a.transposed) return false;
  if (kernel.accepts != nullptr && !kernel.accepts(a)) return false;
  if (problem.is_scaled()) {
    // The FP8 sums of Hopper's wgmma have too few bits for an output in f32.
    const bool is_too_coarse = kernel.kind == MatmulKind::kTiles && a.w.format != RowInt8::kId && a.y_dtype == KL_F32;
    return a.columns <= kernel.most_columns && !is_too_coarse;
  }
  const bool has_16_bits = problem.x_type != KL_F32 && !is_converted;
  if (a.w.has(kReordered) && (!has_16_bits || 2 * a.columns > problem.most_reordered_bytes)) return false;
  if (kernel.kind == MatmulKind::kGemv) return gemv_matrix_of(a.w, a.rows, a.experts).has_value();
  if (kernel.kind == MatmulKind::kWarpTiles) return a.columns % 8 == 0;
  if (kernel.kind == MatmulKind::kWarpSteps)
    return a.tokens <= kernel.tile.tokens && a.columns % 8 == 0 && !problem.has_experts();
  return kernel.kind != MatmulKind::kFewRows || !problem.has_experts();
}

bool needs_panels(const MatmulKernel& kernel, const MatmulProblem& problem) {
  const kernels::MatmulArguments& a = problem.whole;
  if (problem.is_decoded_by(kernel)) return false;
  if (kernel.weights != Takes::kPacked && (a.w.format != kDenseFormat || problem.has_scaled_panels())) return true;
  return kernel.kind != MatmulKind::kGeneral && !can_read(kernel, a.w.parts[kCodes], a.w_pitch);
}

void plan_input(const MatmulKernel& kernel, const MatmulProblem& problem, Route& route) {
  const kernels::MatmulArguments& a = problem.whole;
  route.batch_tokens = a.tokens;
  if (problem.form != XForm::kAsGiven) {
    route.input = Route::Input::kConverted;
  } else if (a.w.has(kReordered) && !route.has_panels) {
    route.input = Route::Input::kReordered;
  } else if (kernel.kind != MatmulKind::kGeneral && !can_read(kernel, a.x, a.x_stride * problem.value_bytes())) {
    route.input = Route::Input::kAligned;
  } else {
    return;
  }
  route.x_pitch = problem.pitch_of_copy(a.columns);
  const i64 room = room_left(kernel, problem, route) / (route.has_panels ? 2 : 1);
  route.batch_tokens = divide_up(a.tokens, divide_up(a.tokens, std::max<i64>(room / route.x_pitch, 1)));
  route.x_bytes = round_up(route.batch_tokens * route.x_pitch, kScratchAlignment);
  route.cycles += copying_cycles(problem, a.tokens * a.columns);
}

// The scales of a transposed panel take two more of its rows.
i64 panel_bytes(const MatmulProblem& problem, i64 rows) {
  const kernels::MatmulArguments& a = problem.whole;
  return panel_pitch(problem, rows) * (a.transposed ? a.columns + (problem.has_scaled_panels() ? 2 : 0) : rows);
}

// A panel's last wave of tiles may be nearly empty, so the tallest panel is not always the best.
double plan_panels(const MatmulKernel& kernel, const MatmulProblem& problem, Route& route) {
  const kernels::MatmulArguments& a = problem.whole;
  const i64 room = room_left(kernel, problem, route);
  const auto cycles_of = [&](i64 rows, int experts) {
    if (rows == 0) return 0.0;
    const int copies = problem.has_scaled_panels() && a.w.format != kDenseFormat ? 2 : 1;
    return copies * copying_cycles(problem, experts * rows * a.columns) +
           best_schedule(kernel, problem, route.batch_tokens, rows, experts).cycles;
  };
  if (const i64 each = panel_bytes(problem, a.rows); each <= room) {
    route.panel_experts = static_cast<int>(std::min<i64>(a.experts, room / each));
    return cycles_of(a.rows, route.panel_experts) * a.experts / route.panel_experts;
  }

  constexpr int kTrials = 12;
  const i64 fitting = room / std::max(a.columns * problem.value_bytes() + 16, problem.pitch_of_copy(a.columns));
  const i64 unit = fitting >= 256 ? 256 : (a.transposed || fitting >= kRunLength ? kRunLength : 1);
  double least = 0;
  route.panel_experts = 1;
  i64 rows = std::max(fitting / unit * unit, unit);
  for (int trial = 0; trial < kTrials && rows > 0; ++trial, rows -= unit) {
    const i64 whole_panels = a.rows / rows;
    const double cycles = static_cast<double>(whole_panels) * cycles_of(rows, 1) + cycles_of(a.rows % rows, 1);
    if (trial > 0 && cycles >= least) continue;
    route.panel_rows = std::min(rows, a.rows);
    least = cycles;
  }
  return least * a.experts;
}

}  // namespace

// Rounding can still leave a cluster's last blocks without steps. Those skip the mainloop, and add zeros.
i64 most_split_k(const MatmulKernel& kernel, const MatmulProblem& problem) {
  if (!kernel.has_clusters && kernel.kind != MatmulKind::kWarpTiles) return 1;
  const int most = kernel.has_clusters ? problem.gpu->occupancy_of(kernel).cluster : kernels::kMostSplitK;
  return std::clamp<i64>(problem.steps_of(kernel), 1, most);
}

i64 panel_pitch(const MatmulProblem& problem, i64 rows) {
  return problem.pitch_of_copy(problem.whole.transposed ? rows : problem.whole.columns);
}

std::optional<Route> Route::of(const MatmulKernel& kernel, const MatmulProblem& problem) {
  if (!is_suitable(kernel, problem)) return std::nullopt;
  const kernels::MatmulArguments& a = problem.whole;
  Route route{.form = problem.form};
  route.has_panels = needs_panels(kernel, problem);
  route.panel_rows = a.rows;
  route.panel_experts = a.experts;
  route.list_bytes = plugin::list_bytes(problem, a.tokens, kernel.tile.tokens);
  plan_input(kernel, problem, route);
  const double batch = route.has_panels ? plan_panels(kernel, problem, route)
                                        : best_schedule(kernel, problem, route.batch_tokens, a.rows, a.experts).cycles;
  if (std::isinf(batch)) return std::nullopt;
  route.cycles += batch * static_cast<double>(divide_up(a.tokens, route.batch_tokens));
  if (route.has_panels)
    route.panel_bytes = round_up<i64>(route.panel_experts * plugin::panel_bytes(problem, route.panel_rows), 16);
  return route;
}

}  // namespace kernlet::plugin
