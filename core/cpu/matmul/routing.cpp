// The steps between a layer's products: sorting a router's choices, moving rows by them, and the gate.
#include <algorithm>
#include <functional>
#include <numeric>
#include <span>

#include "core/base/tensors.hpp"
#include "core/cpu/kernels.hpp"
#include "core/cpu/thread_pool.hpp"
#include "core/formats/floats.hpp"
#include "core/formats/selection.hpp"
#include "plugins/families/matmul/operations.hpp"

namespace kernlet::cpu {
namespace {

[[gnu::noinline]] float value_in(const kl_tensor& matrix, i64 row, i64 column) {
  return load_float(matrix.data, matrix.dtype, row * matrix.strides[0] + column);
}

// Fills the matrix with `value_at(row, column)`.
void fill_matrix(const Job& job, const kl_tensor& matrix, const std::function<float(i64, i64)>& value_at) {
  constexpr i64 kValuesInTask = 1 << 14;
  parallel_for(job.threads, matrix.shape[0], divide_up<i64>(kValuesInTask, matrix.shape[1]), [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      for (i64 column = 0; column < matrix.shape[1]; ++column)
        store_float(matrix.data, matrix.dtype, row * matrix.strides[0] + column, value_at(row, column));
    }
  });
}

void apply_gate_reference(const Job& job) {
  using Op = op::ApplyGate;
  const kl_tensor& gate = job[Op::kGate];
  const kl_tensor& up = job[Op::kUp];
  fill_matrix(job, job[Op::kY], [&](i64 row, i64 column) {
    const bool in_turns = up.dtype == 0;
    return job.options<Op>().of(value_in(gate, row, in_turns ? 2 * column : column),
                                value_in(in_turns ? gate : up, row, in_turns ? 2 * column + 1 : column));
  });
}

void sort_choices_reference(const Job& job) {
  using Op = op::SortChoices;
  const kl_tensor& indices = job[Op::kIndices];
  const std::span places(job.data<int>(Op::kPlaces), indices.shape[0]);
  const std::span counts(job.data<int>(Op::kCounts), job[Op::kCounts].shape[0]);
  std::ranges::fill(counts, 0);
  for (i64 choice = 0; choice < indices.shape[0]; ++choice) {
    const int expert = places[choice] = expert_at(indices.data, indices.dtype == KL_I64, choice, std::ssize(counts));
    if (expert == kBadExpert) job.report(KL_CAUSE_BAD_INDEX, job.axis(Op::kChoices).first + choice);
    if (expert >= 0) ++counts[expert];
  }
  // Each count becomes its expert's next place, and so ends as the first place of the expert after it.
  std::exclusive_scan(counts.begin(), counts.end(), counts.begin(), 0);
  for (int& place : places) place = place >= 0 ? counts[place]++ : place;
  std::adjacent_difference(counts.begin(), counts.end(), counts.begin());
}

void spread_rows_reference(const Job& job) {
  using Op = op::SpreadRows;
  const kl_tensor& x = job[Op::kFrom];
  const kl_tensor& sorted = job[Op::kTo];
  const i64 choices = job[Op::kPlaces].shape[0];
  const i64 size = element_bytes(x.dtype);
  for (i64 choice = 0; choice < choices; ++choice) {
    const i64 place = job.data<const int>(Op::kPlaces)[choice];
    if (place < 0) continue;
    std::copy_n(static_cast<const u8*>(x.data) + choice / (choices / x.shape[0]) * x.strides[0] * size,
                x.shape[1] * size, static_cast<u8*>(sorted.data) + place * sorted.strides[0] * size);
  }
}

void combine_rows_reference(const Job& job) {
  using Op = op::CombineRows;
  const kl_tensor& routing = job[Op::kRouting];
  const kl_tensor& sorted = job[Op::kFrom];
  const int* places = job.data<const int>(Op::kPlaces);
  const i64 slots = job[Op::kPlaces].shape[0] / job[Op::kTo].shape[0];
  fill_matrix(job, job[Op::kTo], [&](i64 row, i64 column) {
    float sum = 0;
    for (i64 choice = row * slots; choice < (row + 1) * slots; ++choice) {
      if (places[choice] == kBadExpert) return float_from_bits(kNanBits);
      if (places[choice] == kNoExpert) continue;
      sum += value_in(sorted, places[choice], column) *
             (routing.dtype != 0 ? load_float(routing.data, routing.dtype, choice) : 1);
    }
    return sum;
  });
}

}  // namespace

template <>
Kernels kernels_of<op::ApplyGate>() {
  return {.reference = apply_gate_reference};
}

template <>
Kernels kernels_of<op::SortChoices>() {
  return {.reference = sort_choices_reference};
}

template <>
Kernels kernels_of<op::SpreadRows>() {
  return {.reference = spread_rows_reference};
}

template <>
Kernels kernels_of<op::CombineRows>() {
  return {.reference = combine_rows_reference};
}

}  // namespace kernlet::cpu
