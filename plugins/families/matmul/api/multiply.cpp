// Says where a product may be cut: between tokens and between rows of w, and so that no sum is rounded twice.
#include <numeric>

#include "core/base/tensors.hpp"
#include "core/formats/floats.hpp"
#include "core/formats/selection.hpp"
#include "plugins/families/matmul/api/problem.hpp"

namespace kernlet {
namespace {

// Halves the scratch that the plugin may use. False once that is too small to matter.
bool shrink_scratch(op::Matmul::Options& options) {
  constexpr uint32_t kFirst = 32 << 20;
  constexpr uint32_t kLast = 32 << 10;
  if (options.most_scratch != 0 && options.most_scratch <= kLast) return false;
  options.most_scratch = options.most_scratch == 0 ? kFirst : options.most_scratch / 2;
  return true;
}

void run_step(Call& call, const MatmulProblem& problem, const kl_tensor& outliers) {
  using Op = op::Matmul;
  const bool adds_outliers = outliers.dtype != 0;
  const bool cuts_rows = !problem.has_experts() && !problem.options.transposes;
  const int64_t rows = problem.y.shape[1];
  const auto operands = [&](const Piece& piece) {
    MatmulProblem part = problem.of_tokens(piece[Op::kTokens]);
    if (piece[Op::kRows].length() < rows) {
      part.w = slice(part.w, piece[Op::kRows]);
      part.y = slice(part.y, piece[Op::kRows]);
      part.bias = slice(part.bias, piece[Op::kRows]);
    }
    part.options.accumulates = part.options.accumulates || adds_outliers;
    Operands all = part.operands();
    if (adds_outliers) all.emplace_back(op::AddOutliers::kOutliers, outliers);
    return all;
  };
  Op::Options options = adds_outliers ? Op::Options{} : problem.options;
  Step step{.operation = adds_outliers ? op::AddOutliers::kName : Op::kName,
            .axes = {Axis{rows, cuts_rows ? cut_step(problem.w) : rows},
                     Axis{.length = problem.tokens(), .origin = problem.first_token, .whole = problem.all_tokens}},
            .operands = operands,
            .options = &options,
            .depth = problem.x.view.shape[1]};
  // The plugin can take less of the weights at once, and do without split-K.
  if (!adds_outliers && call.is_on_gpu()) step.shrink = [&] { return shrink_scratch(options); };
  call.run(step);
}

// Packed, and on the host.
kl_tensor host_matrix(void* data, int32_t dtype, int64_t rows, int64_t columns) {
  return {.data = data,
          .device = KL_CPU,
          .device_id = 0,
          .dtype = dtype,
          .rank = 2,
          .strided = 1,
          .shape = {rows, columns},
          .strides = {columns, 1}};
}

void convert(const kl_tensor& from, const kl_tensor& to) {
  for (int64_t i = 0; i < element_count(from); ++i)
    store_float(to.data, to.dtype, i, load_float(from.data, from.dtype, i));
}

bool has_pieces_to_sum(const MatmulProblem& problem) {
  return problem.options.transposes && problem.w.view.device == KL_CPU;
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
    const kl_tensor rounded = host_matrix(narrow.data(), part.y.dtype, part.tokens(), length);
    MatmulProblem sums = part;
    sums.y = host_matrix(wide.data(), KL_F32, part.tokens(), length);
    sums.options.accumulates = true;
    if (part.options.accumulates) {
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
    Step step{.operation = op::Matmul::kName,
              .axes = {Axis{part.tokens()}},
              .operands = [&](const Piece& piece) { return operands_for(piece[0], {}); },
              .options = &sums.options};
    if (part.bias.dtype != 0) call.run(step);
    step.axes[1] = {part.w.view.shape[0], std::lcm(cut_step(part.w), kAlignedColumns)};
    step.operands = [&](const Piece& piece) { return operands_for(piece[0], piece[1]); };
    step.depth = length;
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
  const kl_tensor counts = host_tensor(stored.data(), problem.counts.dtype, {experts});
  call.copy(region_of(problem.counts), region_of(counts));
  const ExpertCounts read{counts.data, counts.dtype == KL_I64, experts};
  if (const i64 faulty = read.first_fault(problem.all_tokens, problem.options.counts_may_fall_short); faulty >= 0) {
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
