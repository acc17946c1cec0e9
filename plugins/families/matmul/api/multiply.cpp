// Says where a product may be cut: between tokens and between rows of w, and so that no sum is rounded twice.
#include <numeric>

#include "core/base/tensors.hpp"
#include "core/formats/floats.hpp"
#include "core/formats/selection.hpp"
#include "plugins/families/matmul/api/problem.hpp"

namespace kernlet {
namespace {

// Sets only what is needed, so that a plugin that knows no options can take a plain product.
struct Flags {
  explicit Flags(const MatmulProblem& problem) : options{sizeof(kl_product_options), problem.options.flags, 0, 0} {}
  [[nodiscard]] const void* or_null() const {
    return options.flags != 0 || options.most_scratch != 0 ? &options : nullptr;
  }

  // Halves the scratch that the plugin may decode weights into. False once that is too small to matter.
  bool shrink_scratch() {
    constexpr uint32_t kFirst = 32 << 20;
    constexpr uint32_t kLast = 32 << 10;
    if (options.most_scratch == kLast) return false;
    options.most_scratch = options.most_scratch == 0 ? kFirst : options.most_scratch / 2;
    return true;
  }

  kl_product_options options;
};

void run_step(Call& call, const MatmulProblem& problem, const kl_tensor& outliers) {
  const bool adds_outliers = outliers.dtype != 0;
  const bool cuts_rows = !problem.has_experts() && !problem.has(KL_MATMUL_TRANSPOSE);
  const int64_t rows = problem.y.shape[1];
  const auto operands = [&](const Piece& piece) {
    MatmulProblem part = problem.of_tokens(piece[1]);
    if (piece[0].length() < rows) {
      part.w = slice(part.w, piece[0]);
      part.y = slice(part.y, piece[0]);
      part.bias = slice(part.bias, piece[0]);
    }
    Operands all = part.operands();
    if (adds_outliers) {
      all[2].access = Access::kUpdate;
      all.emplace_back("the outliers", Access::kRead, outliers);
    }
    return all;
  };
  Flags flags(problem);
  Step step{.operation = adds_outliers ? "add_outliers" : "matmul",
            .axes = {Axis{rows, cuts_rows ? cut_step(problem.w) : rows}, Axis{problem.tokens()}},
            .operands = operands,
            .second_origin = problem.first_token,
            .second_length = problem.has_experts() ? problem.all_tokens : 0};
  if (!adds_outliers) step.options_of = [&](const Piece&) { return flags.or_null(); };
  // These weights cannot be cut, so it is left to the plugin to take less of them at once.
  if (!cuts_rows && !adds_outliers && call.is_on_gpu()) step.shrink = [&] { return flags.shrink_scratch(); };
  call.run(step);
}

void convert(const kl_tensor& from, const kl_tensor& to) {
  for (int64_t i = 0; i < element_count(from); ++i)
    store_float(to.data, to.dtype, i, load_float(from.data, from.dtype, i));
}

bool has_pieces_to_sum(const MatmulProblem& problem) {
  return problem.has(KL_MATMUL_TRANSPOSE) && problem.w.view.device == KL_CPU;
}

// Weights can be cut only between rows, which this product sums over. So the sums stay in f32 while the pieces of w
// pass, and are rounded on the host.
void run_transposed_in_pieces(Call& call, const MatmulProblem& problem) {
  constexpr int64_t kMostSums = 1 << 24;
  constexpr int64_t kAlignedColumns = 8;  // Every piece of x then needs the same scratch.
  const int64_t length = problem.y.shape[1];
  const int64_t batch = std::max<int64_t>(kMostSums / length, 1);
  for (int64_t first = 0; first < problem.tokens(); first += batch) {
    const MatmulProblem part = problem.of_tokens({first, std::min(first + batch, problem.tokens())});
    std::vector<float> wide(part.tokens() * length);
    std::vector<float> narrow(wide.size());
    const kl_tensor rounded{narrow.data(), KL_CPU, 0, part.y.dtype, 2, 1, {part.tokens(), length}, {length, 1}};
    MatmulProblem sums = part;
    sums.y = {wide.data(), KL_CPU, 0, KL_F32, 2, 1, {part.tokens(), length}, {length, 1}};
    sums.options.flags |= KL_MATMUL_ACCUMULATE;
    if (part.has(KL_MATMUL_ACCUMULATE)) {
      call.copy(region_of(part.y), region_of(rounded));
      convert(rounded, sums.y);
    }
    const auto operands_for = [&](Range tokens, Range rows) {
      MatmulProblem piece = sums.of_tokens(tokens);
      piece.x.view = slice(piece.x.view, rows);
      piece.w = slice(piece.w, rows);
      if (rows.length() > 0) piece.bias = {};
      return piece.operands();
    };
    const Flags flags(sums);
    Step step{"matmul", {Axis{part.tokens()}, Axis{}}, [&](const Piece& piece) { return operands_for(piece[0], {}); }};
    step.options = flags.or_null();
    if (part.bias.dtype != 0) call.run(step);
    step.axes[1] = {part.w.view.shape[0], std::lcm(cut_step(part.w), kAlignedColumns)};
    step.operands = [&](const Piece& piece) { return operands_for(piece[0], piece[1]); };
    call.run(step);
    convert(sums.y, rounded);
    call.copy(region_of(rounded), region_of(part.y));
  }
}

void run_without_cutting_experts(Call& call, const MatmulProblem& problem, const kl_tensor& outliers) {
  if (has_pieces_to_sum(problem) && !problem.has_experts()) {
    run_transposed_in_pieces(call, problem);
  } else {
    run_step(call, problem, outliers);
  }
}

// The call blocks anyway, so the host may read the counts, and only the experts that have tokens travel.
void run_expert_by_expert(Call& call, const MatmulProblem& problem, const kl_tensor& outliers) {
  const int64_t experts = problem.counts.shape[0];
  std::vector<int64_t> stored(experts);
  const kl_tensor counts{stored.data(), KL_CPU, 0, problem.counts.dtype, 1, 0, {experts}, {}};
  call.copy(region_of(problem.counts), region_of(counts));
  const ExpertCounts read{counts.data, counts.dtype == KL_I64, experts};
  if (const i64 faulty = read.first_fault(problem.all_tokens); faulty >= 0) {
    call.report(KL_CAUSE_BAD_COUNTS, faulty);
    call.poison(region_of(problem.y), problem.y.dtype);
    return;
  }

  // Experts that share a block of scales travel together.
  const int64_t rows = problem.w.view.shape[0] / experts;
  const int64_t together = cut_step(problem.w) / std::gcd(cut_step(problem.w), rows);
  const auto clipped = [&](int64_t token) { return std::clamp<int64_t>(token, 0, problem.tokens()); };
  Range tokens{0, -problem.first_token};
  for (int64_t first = 0; first < experts; first += together) {
    const Range group{first, std::min(first + together, experts)};
    tokens.begin = tokens.end;
    for (int64_t expert = group.begin; expert < group.end; ++expert) tokens.end += read.of(expert);
    MatmulProblem part = problem.of_tokens({clipped(tokens.begin), clipped(tokens.end)});
    part.first_token = clipped(tokens.begin) - tokens.begin;
    part.all_tokens = tokens.length();
    part.w = slice(part.w, {group.begin * rows, group.end * rows});
    if (part.bias.dtype != 0) part.bias = slice(part.bias, group, {0, part.bias.shape[1]});
    part.counts = group.length() > 1 ? slice(counts, group) : kl_tensor{};
    run_without_cutting_experts(call, part, outliers);
  }
}

}  // namespace

int64_t work_of(const Call& call, const MatmulProblem& problem) {
  if (!call.is_staged() || !has_pieces_to_sum(problem)) return problem.tokens() * problem.y.shape[1];
  return problem.tokens() * (problem.x.view.shape[1] + (problem.bias.dtype != 0 ? 1 : 0));
}

void multiply(Call& call, const MatmulProblem& problem, const kl_tensor& outliers) {
  if (problem.tokens() == 0 || problem.y.shape[1] == 0) return;
  if (!call.is_staged()) {
    run_step(call, problem, outliers);
  } else if (problem.has_experts()) {
    run_expert_by_expert(call, problem, outliers);
  } else {
    run_without_cutting_experts(call, problem, outliers);
  }
}

}  // namespace kernlet
