// Parallelizes a product: a batch of tokens at a time, with the rows of weights split among threads. No output
// depends on how the rows are split.
#include <memory>

#include "core/cpu/matmul/batch.hpp"
#include "core/cpu/thread_pool.hpp"

namespace kernlet::cpu {
namespace {

constexpr i64 kLeastTaskRows = 12;  // A multiple of every tile's rows.

// Long tasks keep the tokens in the cache and the prefetch going, and short ones end together.
i64 task_rows(const Job& job, const Batch& batch, bool is_by_tiles) {
  constexpr i64 kLeastProducts = 1 << 16;
  constexpr i64 kTasksOfThread = 6;
  const MatmulOperands& op = batch.op;
  const i64 of_tiles = round_up<i64>(divide_up<i64>(op.rows, kTaskRows), job.threads);
  const i64 tasks = is_by_tiles ? of_tiles : kTasksOfThread * job.threads;
  const i64 rows = greater(divide_up<i64>(op.rows, tasks), kLeastProducts / (op.columns * batch.count + 1));
  return round_up(rows, op.transposed ? kTaskRows / 2 : kLeastTaskRows);
}

void multiply_rows(const Batch& batch, const Method& method, i64 first_row, int rows, ThreadBuffers& buffers) {
  if (method.is_by_tiles) {
    for (i64 row = 0; row < round_up<i64>(rows, kLeastTaskRows); ++row)
      std::fill_n(buffers.sums + row * kAccumulatorPitch, round_up(batch.count, batch.tile_tokens()), 0.0F);
  } else {
    std::fill_n(buffers.sums, batch.count * kTaskRows, 0.0F);
  }
  method.multiply(batch, first_row, rows, buffers);
  for (i64 token = 0; token < batch.count; ++token) {
    float transposed[kTaskRows];
    for (i64 row = 0; method.is_by_tiles && row < rows; ++row)
      transposed[row] = buffers.sums[row * kAccumulatorPitch + token];
    float* sums = method.is_by_tiles ? transposed : buffers.sums + token * kTaskRows;
    batch.op.epilogue_of_rows(batch.variant, batch.first + token, first_row, sums, rows);
  }
}

void multiply_batch(const Job& job, const Batch& batch, ThreadBuffers* all_buffers) {
  constexpr i64 kValuesInTask = 1 << 15;
  const bool has_integers = batch.op.rounds_input && batch.variant.integer_loops_for != nullptr;
  const Method method = has_integers ? integer_method(batch) : float_method(batch);
  const int step = method.is_by_tiles ? batch.tile_tokens() : 1;
  const i64 tokens_in_task = round_up<i64>(1 + kValuesInTask / (batch.op.columns + 1), step);
  parallel_for(job.threads, batch.count, tokens_in_task, [&](i64 begin, i64 end) {
    for (i64 token = begin; token < end; token += step) method.pack(batch, static_cast<int>(token));
  });
  parallel_for_workers(
      job.threads, batch.op.rows, task_rows(job, batch, method.is_by_tiles), [&](int worker, i64 begin, i64 end) {
        for (i64 row = begin; row < end; row += kTaskRows)
          multiply_rows(batch, method, row, static_cast<int>(lesser<i64>(end - row, kTaskRows)), all_buffers[worker]);
      });
}

uint64_t matmul_scratch(const Job& job) {
  const i64 tokens = lesser<i64>(job[op::Matmul::kY].shape[0], kBatchTokens);
  const i64 columns = job[op::Matmul::kX].view.shape[1];
  const bool is_rounded = job.options<op::Matmul>().rounds_x;
  const bool has_tiles = tokens > (is_rounded ? kMostFewRoundedTokens : kMostFewTokens);
  const i64 of_tiles = has_tiles ? round_up<i64>(tokens, i64{2} * job.variant->lanes) * columns : 0;
  return greater(of_tiles, lesser<i64>(tokens, kMostFewTokens) * Batch::padded(columns, is_rounded)) * sizeof(float);
}

void matmul_by_tiles(const Job& job) {
  MatmulOperands op(job);
  auto* memory = static_cast<u8*>(job.call().scratch.data);
  // The buffers are not in the scratch, whose size must not depend on the threads: under a memory limit it decides
  // the cut.
  const auto all_buffers = std::make_unique_for_overwrite<ThreadBuffers[]>(
      lesser<i64>(job.threads, divide_up<i64>(op.rows, kLeastTaskRows)));
  op.for_each_expert(job, [&] {
    for (i64 first = 0; first < op.tokens; first += kBatchTokens) {
      const Batch batch{op, *job.variant, memory, first,
                        static_cast<int>(lesser<i64>(kBatchTokens, op.tokens - first))};
      multiply_batch(job, batch, all_buffers.get());
    }
  });
}

}  // namespace

template <>
Kernels kernels_of<op::Matmul>() {
  return {.reference = matmul_reference, .on_variant = matmul_by_tiles, .scratch = matmul_scratch};
}

}  // namespace kernlet::cpu
