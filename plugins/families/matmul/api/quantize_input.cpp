// A product that quantizes x first, a batch of tokens at a time.
#include "core/api/arguments.hpp"
#include "core/base/tensors.hpp"
#include "core/formats/format.hpp"
#include "plugins/families/matmul/api/problem.hpp"
#include "plugins/families/quantize/operations.hpp"

namespace kernlet {
namespace {

constexpr int64_t kMostCodeBytes = 62'000'000;
constexpr int64_t kLeastLeft = 1'000'000;  // For the plugin, where one token's codes take more than those.

// The codes of some tokens, without memory.
kl_quantized describe_codes(const MatmulProblem& problem, int64_t tokens) {
  auto q = sized<kl_quantized>();
  q.format = problem.x_format;
  q.block_size = problem.w.block_size;
  q.view = problem.x.view;
  q.view.shape[0] = tokens;
  return lay_out_quantized("x", q);
}

int64_t aligned(uint64_t bytes) { return round_up(static_cast<int64_t>(bytes), kAlignment); }

}  // namespace

void quantize_and_multiply(Call& call, const MatmulProblem& problem) {
  const int64_t tokens = problem.tokens();
  const int64_t columns = problem.x.view.shape[1];
  if (tokens == 0 || columns == 0 || problem.y.shape[1] == 0) {
    multiply(call, problem);
    return;
  }
  const int64_t words = problem.outlier_threshold > 0 ? divide_up<int64_t>(columns, kRunLength) : 0;
  const auto bytes_for = [&](int64_t count) {
    const kl_quantized codes = describe_codes(problem, count);
    return aligned(4 * words) + aligned(codes.parts[KL_PART_SCALES].bytes) + aligned(codes.parts[KL_PART_CODES].bytes);
  };
  // A plugin copies operands whose rows are not aligned, in the other three quarters.
  const bool has_aligned_rows = (reinterpret_cast<uintptr_t>(problem.w.parts[KL_PART_CODES].data) | columns) % 16 == 0;
  const int64_t room = kMostCodeBytes / (has_aligned_rows ? 1 : 4);
  const int64_t most = std::max<int64_t>(
      room / static_cast<int64_t>(columns + describe_codes(problem, 1).parts[KL_PART_SCALES].bytes), 1);
  const Axis batch{divide_up(tokens, divide_up(tokens, most))};
  const Call::Temporary temporary =
      call.temporary(batch, [&](const Piece& piece) { return bytes_for(piece[0].length()); });
  call.expect_work(tokens * (words > 0 ? 2 : 1) * (1 + problem.y.shape[1]));

  const kl_tensor outliers = words > 0 ? temporary.vector(0, KL_U32, words) : kl_tensor{};
  const op::FindOutliers::Options options{problem.outlier_threshold};
  if (words > 0) {
    using Op = op::FindOutliers;
    const auto operands = [&](const Piece& piece) {
      return Operands{{Op::kX, slice(problem.x, piece[Op::kTokens]).view}, {Op::kOutliers, outliers}};
    };
    call.run({.operation = Op::kName, .axes = {Axis{tokens}}, .operands = operands, .options = &options});
  }
  for (int64_t first = 0; first < tokens; first += temporary.length) {
    MatmulProblem part = problem.of_tokens({first, std::min(first + temporary.length, tokens)});
    MatmulProblem quantized = part;
    quantized.options.most_scratch =
        static_cast<uint32_t>(std::max(op::Matmul::kMostScratch - bytes_for(batch.length), kLeastLeft));
    kl_quantized& codes = quantized.x = describe_codes(problem, part.tokens());
    codes.view.device = temporary.bytes.device;
    codes.view.device_id = temporary.bytes.device_id;
    codes.parts[KL_PART_SCALES].data = advance(temporary.bytes.data, aligned(4 * words));
    codes.parts[KL_PART_CODES].data =
        advance(codes.parts[KL_PART_SCALES].data, aligned(codes.parts[KL_PART_SCALES].bytes));
    using Op = op::QuantizeInputs;
    const auto operands = [&](const Piece& piece) {
      return Operands{{Op::kX, slice(part.x, piece[Op::kTokens]).view},
                      {Op::kQ, slice(codes, piece[Op::kTokens])},
                      {Op::kOutliers, outliers}};
    };
    call.run({.operation = Op::kName,
              .axes = {Axis{.length = part.tokens(), .origin = first}},
              .operands = operands,
              .options = &options});
    multiply(call, quantized);
    part.bias = {};
    if (words > 0) multiply(call, part, outliers);
  }
}

}  // namespace kernlet
