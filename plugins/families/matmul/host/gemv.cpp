#include "plugins/families/matmul/host/gemv.hpp"

#include <algorithm>

namespace kernlet::plugin {
namespace {

using kernels::GemvArguments;
using kernels::GemvLayout;
using kernels::GemvMatrix;

struct GemvFormat {
  int id;
  u32 step_bytes;
  u32 alignment;
  u32 most_chunks;
  bool by_half_runs;
  bool has_scales_apart;
};

template <class... Formats>
constexpr std::array<GemvFormat, sizeof...(Formats)> facts_of(FormatList<Formats...> /*all*/) {
  return {{{Formats::kId, kernels::step_bytes<Formats>(), kernels::gemv_alignment<Formats>(),
            kernels::kGemvChunks<Formats>, kernels::ScaledByHalfRuns<Formats>, !kernels::BlocksOfGguf<Formats>}...}};
}
constexpr auto kGemvFormats = facts_of(kernels::GemvFormats{});

// A lane copies one aligned word for the scales of its two runs, so those must lie in one. NVFP4's two scales of a run
// count as one of 16 bits.
bool describe_scales(const Weights& w, i64 rows, GemvMatrix& matrix) {
  GemvLayout& layout = matrix.layout;
  const bool is_nvfp4 = w.format == Nvfp4::kId;
  const i64 group = is_nvfp4 ? kRunLength : w.block_columns;
  layout.scale_dtype = w.scale_dtype;
  const bool has_halves = is_nvfp4 || w.scale_dtype == KL_F16 || w.scale_dtype == KL_BF16;
  layout.scale_bytes = w.format == Mxfp4::kId ? 1 : (has_halves ? 2 : 4);
  layout.scales_per_row = static_cast<u32>(divide_up(w.columns, group));
  layout.group_multiplier = group_multiplier_for(group);
  layout.scale_per_run = group == kRunLength;
  layout.global_rows = is_nvfp4 ? static_cast<u32>(w.block_rows) : 0;
  layout.has_zeros = w.has(kZeroPoints);
  kernels::GemvHalf& half = matrix.halves[0];
  half.scales = w.part<u8>(kScales);
  half.extras = is_nvfp4 || layout.has_zeros ? w.part<u8>(is_nvfp4 ? kScaleScales : kZeros) : nullptr;

  constexpr i64 kTwoRuns = i64{2} * kRunLength;
  const i64 groups = w.rows * layout.scales_per_row;
  const bool share_a_word = layout.scale_per_run ? layout.scale_bytes < 4 : group % kTwoRuns == 0 || group >= w.columns;
  const bool are_whole_words = groups * (w.has(kZeroPoints) ? 1 : layout.scale_bytes) % 4 == 0 &&
                               is_aligned(half.scales, 4) && is_aligned(half.extras, 4);
  return w.columns % kTwoRuns == 0 && share_a_word && are_whole_words && groups * layout.scale_bytes <= UINT32_MAX &&
         layout.global_rows % rows == 0;
}

}  // namespace

std::optional<GemvMatrix> gemv_matrix_of(const Weights& w, i64 rows, i64 experts) {
  const auto* format = std::ranges::find(kGemvFormats, w.format, &GemvFormat::id);
  if (format == kGemvFormats.end() || w.count == 0 || w.columns > kernels::kMostFusedColumns || w.rows > INT32_MAX ||
      !is_aligned(w.parts[kCodes], format->alignment))
    return std::nullopt;
  GemvMatrix matrix{};
  GemvLayout& layout = matrix.layout;
  layout.format_index = static_cast<int>(format - kGemvFormats.begin());
  layout.step_bytes = format->step_bytes;
  layout.pitch = static_cast<u32>(w.columns * format->step_bytes / kernels::kStepColumns);
  matrix.halves[0].codes = w.part<u8>(kCodes);
  matrix.halves[0].rows = static_cast<u32>(w.rows);
  matrix.expert_rows = static_cast<u32>(w.rows / experts);
  matrix.outputs = static_cast<u32>(rows);

  // Every step of every row starts at a multiple of the lowest bit here, and so at most 16 less that after a chunk.
  const u32 bits =
      static_cast<u32>(reinterpret_cast<uintptr_t>(w.parts[kCodes])) | layout.pitch | layout.step_bytes | 16;
  layout.chunks = static_cast<int>(divide_up<u32>(layout.step_bytes + 16 - (bits & -bits), 16));
  layout.stage_pitch = kernels::stage_pitch_for(format->most_chunks);
  layout.by_half_runs = format->by_half_runs;
  if (format->has_scales_apart && !describe_scales(w, rows, matrix)) return std::nullopt;
  return matrix;
}

bool set_lower_half(const GemvMatrix& from, i64 first_row, u32 row_step, GemvMatrix& matrix) {
  const GemvLayout& layout = matrix.layout;
  const kernels::GemvHalf& upper = matrix.halves[0];
  kernels::GemvHalf& lower = matrix.halves[1] = from.halves[0];
  lower.first_row = static_cast<u32>(first_row);
  matrix.four_rows_bytes = 4 * row_step * layout.pitch;
  matrix.to_lower_half = first_row * layout.pitch + static_cast<i64>(reinterpret_cast<uintptr_t>(lower.codes) -
                                                                     reinterpret_cast<uintptr_t>(upper.codes));
  // The last step's chunks reach this far into the rows after their own.
  const i64 excess =
      (divide_up(layout.pitch, layout.step_bytes) - 1) * layout.step_bytes + 16 * layout.chunks - i64{layout.pitch};
  const i64 careful_row = std::min<i64>(upper.rows, lower.rows - first_row) - divide_up<i64>(excess, layout.pitch);
  matrix.careful_row = excess > 0 ? static_cast<int>(careful_row) : INT32_MAX;
  return layout == from.layout;
}

void set_gemv_input(const MatmulKernel& kernel, const void* x, int dtype, i64 stride, i64 columns, i64 rows,
                    GemvArguments& a) {
  a.x = static_cast<const u8*>(x);
  a.x_dtype = dtype;
  a.stages = kernel.tile.stages;
  a.x_pitch = stride * bytes_of(dtype);
  a.columns = static_cast<int>(columns);
  a.row_steps = divide_up(a.columns, kernels::kStepColumns);
  a.tokens = static_cast<u32>(rows);
  a.slab_outputs = a.has_gate ? kernels::kHalfRows : kernels::kMmaRows;
  a.row_step = std::max(a.row_step, 1U);
  // The items are as even as they can be, since a block's time grows with its tokens.
  const i64 most = a.slots > 0 ? 1 : kernel.tile.tokens;
  a.items = static_cast<u32>(divide_up(rows, most));
  a.item_tokens = static_cast<int>(divide_up<i64>(rows, a.items));
  a.slots = std::max(a.slots, 1);
  a.x_repeats = std::max(a.x_repeats, 1);
}

GemvArguments gemv_arguments(const MatmulKernel& kernel, const MatmulProblem& problem,
                             const kernels::MatmulArguments& part) {
  GemvArguments a{};
  GemvMatrix& w = a.matrices[0] = gemv_matrix_of(part.w, part.rows, part.experts).value_or(GemvMatrix{});
  set_lower_half(w, kernels::kHalfRows, 1, w);
  w.biases[0] = {part.bias, part.bias_stride, part.bias_dtype};
  w.y = part.y;
  w.y_stride = part.y_stride;
  w.y_dtype = part.y_dtype;
  a.matrix_count = 1;
  a.accumulates = part.accumulates;
  a.weights_ready = part.weights_ready;
  set_gemv_input(kernel, part.x, problem.x_type, part.x_stride, part.columns, part.tokens, a);
  if (problem.has_experts()) {
    a.tile_list = part.tile_list;
    a.experts = part.experts;
    a.item_tokens = static_cast<int>(std::min<i64>(kernel.tile.tokens, part.tokens));
    a.items = static_cast<u32>(problem.token_tiles(part.tokens, kernel.tile.tokens));
  }
  return a;
}

void launch_gemv(Backend& backend, const Job& job, uint32_t index, const StreamSchedule& schedule, bool use_pdl,
                 GemvArguments& a) {
  const GemvGrid grid = lay_out_gemv(schedule, a);
  a.report = job.report();
  backend.launch(index, grid.row_blocks * a.items, &a, job.stream(),
                 {.use_pdl = use_pdl,
                  .threads = schedule.warps() * kernels::kWarpSize,
                  .shared_bytes = static_cast<u32>(grid.shared_bytes)});
}

}  // namespace kernlet::plugin
