#include "plugins/families/matmul/host/choose.hpp"

#include <cmath>
#include <utility>

#include "plugins/families/matmul/host/warp_tiles.hpp"
#include "plugins/families/quantize/host/decoding.hpp"

namespace kernlet::plugin {
namespace {

// A class of kernel, and then its estimate. The general kernel comes last, except that a few tokens do not pay for
// split panels.
using Rank = std::pair<int, double>;
constexpr i64 kMostUnsplitTokens = 8;  // For each expert.

std::optional<Rank> rank_of(const MatmulKernel& kernel, const MatmulProblem& problem) {
  const std::optional<Route> route = Route::of(kernel, problem);
  if (!route) return std::nullopt;
  if (kernel.form == XForm::kSplit && problem.whole.tokens <= kMostUnsplitTokens * problem.whole.experts)
    return Rank{3, route->cycles};
  if (kernel.kind != MatmulKind::kGeneral) return Rank{0, route->cycles};
  return Rank{route->has_panels ? 2 : 1, 0};
}

constexpr XForm kForms[] = {XForm::kAsGiven, XForm::kBf16, XForm::kFp8, XForm::kSplit, XForm::kF16};

struct Fastest {
  MatmulProblem problem;
  uint32_t index;
  Rank rank;
};

std::optional<Fastest> best_ranked(const Backend& backend, const kl_forced& forced, const MatmulProblem& given) {
  std::optional<Fastest> fastest;
  for (const XForm form : kForms) {
    const std::optional<MatmulProblem> problem = given.through(form);
    if (!problem) continue;
    const auto rank = [&](const MatmulKernel& kernel) { return rank_of(kernel, *problem); };
    const Wanted wanted{.operation = op::Matmul::kName, .forced = forced, .dtype = problem->x_type};
    const auto index = cheapest_kernel<MatmulKernel>(backend, wanted, rank);
    const std::optional<Rank> own = index ? rank(backend.kernel<MatmulKernel>(*index)) : std::nullopt;
    if (index && own && (!fastest || *own < fastest->rank)) fastest.emplace(Fastest{*problem, *index, *own});
  }
  return fastest;
}

[[noreturn]] void refuse(const Backend& backend, const Job& job, const MatmulProblem& problem) {
  // Only the split may be at fault. The reason is then that of the kernel which could split K furthest.
  MatmulProblem unsplit = problem;
  unsplit.forced_split_k = 0;
  const auto& kernel = backend.kernel<MatmulKernel>(choose_kernel<MatmulKernel>(
      backend, wanted_for(job, problem.x_type), [&](const MatmulKernel& each) -> std::optional<i64> {
        const std::optional<MatmulProblem> own = unsplit.through(each.form);
        return own && Route::of(each, *own) ? std::optional(-most_split_k(each, *own)) : std::nullopt;
      }));
  std::string reason = std::string(kernel.name) + " cannot split K";
  if (kernel.has_clusters) {
    const i64 most = most_split_k(kernel, problem);
    reason += " among " + std::to_string(problem.forced_split_k) + " blocks: ";
    reason += most == problem.gpu->occupancy_of(kernel).cluster
                  ? "a cluster has at most "
                  : "K = " + std::to_string(problem.whole.columns) + " has steps for only ";
    reason += std::to_string(most);
  } else if (kernel.kind == MatmulKind::kWarpTiles) {
    reason += " among " + std::to_string(problem.forced_split_k) + " blocks: ";
    const i64 most = most_split_k(kernel, problem);
    reason += problem.forced_split_k <= most
                  ? "their partial sums would not fit the scratch"
                  : "with K = " + std::to_string(problem.whole.columns) + " it takes at most " + std::to_string(most);
  }
  throw Failure{KL_UNSUPPORTED, reason};
}

// The length of the last part, where the others have `each`.
i64 last_of(i64 whole, i64 each) { return whole - (divide_up(whole, each) - 1) * each; }

MatmulPlan plan_for(const Backend& backend, const MatmulKernel& kernel, const MatmulProblem& problem) {
  const kernels::MatmulArguments& a = problem.whole;
  MatmulPlan plan{.route = Route::of(kernel, problem).value_or(Route{})};
  Route& route = plan.route;
  for (const bool is_last_batch : {false, true}) {
    for (const bool is_last_panel : {false, true}) {
      const i64 tokens = is_last_batch ? last_of(a.tokens, route.batch_tokens) : route.batch_tokens;
      const i64 rows = is_last_panel ? last_of(a.rows, route.panel_rows) : route.panel_rows;
      const i64 experts = is_last_panel ? last_of(a.experts, route.panel_experts) : route.panel_experts;
      const Schedule schedule = best_schedule(kernel, problem, tokens, rows, static_cast<int>(experts)).schedule;
      plan.schedules[is_last_batch ? 1 : 0][is_last_panel ? 1 : 0] = schedule;
      if (kernel.kind == MatmulKind::kWarpTiles)
        route.partial_bytes =
            std::max(route.partial_bytes, WarpGrid(kernel, problem, tokens, rows, schedule).partial_bytes());
    }
  }
  if (problem.has_experts()) plan.list_tiles = backend.helper("list_tiles");
  if (route.input == Route::Input::kAligned) plan.copy_x = backend.helper("align_rows");
  if (route.input == Route::Input::kReordered) plan.copy_x = backend.helper("reorder_inputs");
  if (route.form == XForm::kBf16) plan.copy_x = backend.helper("round_rows");
  if (route.form == XForm::kFp8) plan.copy_x = backend.helper("round_rows_to_fp8");
  if (route.form == XForm::kSplit) plan.copy_x = backend.helper("split_rows");
  if (route.form == XForm::kF16) plan.copy_x = backend.helper("scale_rows");
  if (route.partial_bytes > 0) plan.add_splits = backend.helper("add_splits");
  if (route.has_panels) {
    const i64 window_columns = a.transposed ? route.panel_rows : a.columns;
    plan.make_panel = decodes_panels(problem)
                          ? choose_panel_decoder(backend, a.w, window_columns, decoded_type(problem))
                          : backend.helper("align_rows");
    plan.scale_panel = a.transposed && problem.has_scaled_panels() ? backend.helper("scale_columns") : plan.copy_x;
  }
  return plan;
}

struct Chosen {
  uint32_t index;
  MatmulPlan plan;

  [[nodiscard]] KernelAndSplit names(const Backend& backend) const {
    return {backend.kernel(index).name, plan.schedules[0][0].split_k};
  }
};

std::optional<Chosen> fastest_of(GpuModel& gpu, const kl_forced& forced, MatmulProblem problem) {
  problem.forced_split_k = forced.split_k;
  for (;;) {
    const std::optional<Fastest> fastest = best_ranked(gpu.backend, forced, problem);
    if (!fastest) return std::nullopt;
    if (!gpu.confirms(fastest->index)) continue;
    const auto& kernel = gpu.backend.kernel<MatmulKernel>(fastest->index);
    return Chosen{fastest->index, plan_for(gpu.backend, kernel, fastest->problem)};
  }
}

// A trial's winner replaces only the choice that it beat. The estimates carry its lead to other numbers of tokens,
// where it may lose it, as by starting another wave of blocks.
std::optional<Chosen> tuned_over(const Chosen& untuned, GpuModel& gpu, const MatmulProblem& problem) {
  const Trial* trial = gpu.backend.tuning().nearest(problem.layer(), problem.whole.tokens);
  if (trial == nullptr || trial->untuned != untuned.names(gpu.backend) || trial->winner == trial->untuned)
    return std::nullopt;
  const std::string kernel(trial->winner.kernel);
  const std::optional<Chosen> winner = fastest_of(gpu, {kernel.c_str(), nullptr, trial->winner.split_k}, problem);
  return winner && winner->plan.route.cycles < trial->limit * untuned.plan.route.cycles ? winner : std::nullopt;
}

}  // namespace

double fastest_cycles(const MatmulProblem& problem) {
  const std::optional<Fastest> fastest = best_ranked(problem.gpu->backend, {}, problem);
  return fastest && fastest->rank.first == 0 ? fastest->rank.second : INFINITY;
}

// The choice depends on the whole job but its bias.
void add_matmul_key(const Job& job, ChoiceKey& key) {
  using Op = op::Matmul;
  for (const kl_tensor* each : {&job[Op::kX].view, &job[Op::kW].view, &job[Op::kY]})
    key.add(each->shape[0], each->shape[1], each->strides[0], each->dtype, ChoiceKey::offset_of(each->data));
  key.add_encoding(job[Op::kX]);
  key.add_encoding(job[Op::kW]);
  const Op::Options& options = job.options<Op>();
  key.add(job[Op::kExpertRows].dtype, job[Op::kExpertRows].shape[0], job.axis(Op::kTokens).whole, options.transposes,
          options.accumulates, options.narrows_x, options.allows_fp8_x, options.most_scratch);
}

void choose_matmul(const Backend& backend, const Job& job, kl_choice& choice) {
  GpuModel gpu(backend);
  MatmulProblem problem(backend, job);
  problem.gpu = &gpu;
  const std::optional<Chosen> untuned = fastest_of(gpu, job.forced(), problem);
  if (!untuned) refuse(backend, job, problem);
  const std::optional<Chosen> tuned = job.is_forced() ? std::nullopt : tuned_over(*untuned, gpu, problem);
  const auto& [index, plan] = tuned ? *tuned : *untuned;
  choice.kernel = index;
  choice.split_k = plan.schedules[0][0].split_k;
  choice.scratch_bytes = plan.route.scratch_bytes();
  choice.estimate = plan.route.cycles;
  choice.layer = problem.layer();
  choice.is_tuned = tuned ? 1 : 0;
  store_state(choice, plan);
}

}  // namespace kernlet::plugin
