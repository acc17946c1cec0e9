#include "core/api/addons/sum.hpp"

#include "core/base/error.hpp"
#include "core/base/tensors.hpp"
#include "core/base/text.hpp"

namespace kernlet {
namespace {

constexpr int kRows = 1;
constexpr int kTerms = 2;
constexpr int kResultRows = 2;

void keep_rows(kl_tensor& result, Range rows) {
  result.data = advance(result.data, rows.begin * result.strides[kResultRows] * element_bytes(result.dtype));
  result.shape[kResultRows] = rows.length();
}

// One stage for some of the rows, whose totals are [1, 1, rows, bytes].
Step stage_of(const Step& whole, Range rows, const kl_tensor& totals, bool finishes) {
  Step step = whole;
  step.axes[kRows] = {rows.length(), 1, rows.begin, whole.axes[kRows].length};
  if (finishes) {
    step.axes[kTerms] = {};
    step.depth = 0;
  }
  step.operands = [=, &whole](Piece piece) {
    const Range own = piece[kRows];
    piece[kRows] = {rows.begin + own.begin, rows.begin + own.end};
    Operands operands = whole.operands(piece);
    keep_rows(operands.back().value.view, piece[kRows]);
    for (Operand& operand : operands) {
      if ((&operand == &operands.back()) != finishes) operand.value.view = {};
    }
    const TensorSlot slot{static_cast<int>(operands.size()), "the totals", Access::kUpdate};
    keep_rows(operands.emplace_back(slot, totals).value.view, own);
    return operands;
  };
  return step;
}

}  // namespace

void check_sum(const Operands& whole, const kl_tensor& work, const kl_tensor& result) {
  const int64_t* terms = whole.front().value.view.shape;
  const int64_t* sums = whole.back().value.view.shape;
  if (terms[0] != 1)
    fail(KL_INVALID, "{} has shape {}; expected at most 3 axes", whole.front().name, shape_text(shape_of(work)));
  if (sums[0] != 1 || sums[1] != 1 || sums[kResultRows] != terms[kRows]) {
    fail(KL_INVALID, "{} has shape {}; expected {} rows, since {} has shape {}", whole.back().name,
         shape_text(shape_of(result)), terms[kRows], whole.front().name, shape_text(shape_of(work)));
  }
}

void run_sum(Call& call, const Step& whole, int64_t total_bytes) {
  constexpr int64_t kMostRows = int64_t{1} << 12;  // At once. More would gain nothing.
  const int64_t rows = whole.axes[kRows].length;
  if (rows == 0) return;
  const Call::Temporary memory = call.temporary_on_device(
      {std::min(rows, kMostRows)}, [&](const Piece& piece) { return piece[0].length() * total_bytes; });
  Axes work = whole.axes;
  ++work[kTerms].length;  // For finishing.
  call.expect_work(size_of(whole_of(work)));

  kl_tensor totals{memory.bytes.data,
                   memory.bytes.device,
                   memory.bytes.device_id,
                   KL_U8,
                   KL_MAX_AXES,
                   1,
                   {1, 1, memory.length, total_bytes},
                   {0, 0, total_bytes, 1}};
  for (int64_t first = 0; first < rows; first += memory.length) {
    call.zero(memory.bytes);
    for (const bool finishes : {false, true})
      call.run(stage_of(whole, {first, std::min(first + memory.length, rows)}, totals, finishes));
  }
}

}  // namespace kernlet
