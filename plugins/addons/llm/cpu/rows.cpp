// The operations that take one row at a time. None allocates, since a body on the context's threads must not throw.
#include <numeric>

#include "plugins/addons/llm/cpu/kernels.hpp"
#include "plugins/addons/llm/kernels/cache_blocks.hpp"

namespace kernlet::llm {
namespace {

template <class Term>
float sum_over(u32 count, const Term& term) {
  double sum = 0;
  for (u32 i = 0; i < count; ++i) sum += term(i);
  return static_cast<float>(sum);
}

// Calls `store` with each softmax of `count` scores and a sink.
template <class Score, class Store>
void softmax_over(u32 count, float sink, const Score& score, const Store& store) {
  float highest = sink;
  for (u32 i = 0; i < count; ++i) highest = std::max(highest, score(i));
  if (highest == minus_infinity()) highest = 0;
  const float sum = sum_over(count, [&](u32 i) { return std::exp(score(i) - highest); }) + std::exp(sink - highest);
  for (u32 i = 0; i < count; ++i) store(i, sum == 0 ? 0 : std::exp(score(i) - highest) / sum);
}

void rotate_head(const RopeArguments& a, const RopePart& part, const Place& at, const Row& to) {
  const Row from = part.from[at];
  const float squares = part.weight.exists() ? sum_over(part.length, [&](u32 i) { return from[i] * from[i]; }) : 0;
  const float factor = 1 / std::sqrt(squares / static_cast<float>(part.length) + a.epsilon);
  const auto value = [&](u32 i) { return part.weight.exists() ? from[i] * factor * part.weight[at][i] : from[i]; };
  for (u32 pair = 0; pair < part.length / 2; ++pair) {
    const auto [first, second] = part.pairing.columns_of(pair);
    const float x = value(first);
    const float y = value(second);
    const bool turns = pair < part.pairing.turned;
    const float angle = turns ? a.rotation.angle_of(pair, a.positions[at], a.factors[at]) : 0;
    to.set(first, turns ? (x * std::cos(angle) - y * std::sin(angle)) * a.rotation.magnitude : x);
    to.set(second, turns ? (x * std::sin(angle) + y * std::cos(angle)) * a.rotation.magnitude : y);
  }
}

}  // namespace

void run(const Cpu& cpu, const MapArguments& a) {
  cpu.for_each_row(a.extent, [&](const Place& at) {
    for (u32 i = 0; i < a.extent.length; ++i) {
      float x = a.x.exists() ? a.x[at][i] : 0;
      float b = a.b.exists() ? a.b[at][i] : 0;
      if (a.limit != 0) {
        x = lesser(x, a.limit);
        b = greater(lesser(b, a.limit), -a.limit);
      }
      x = evaluate(a.function, x);
      a.y[at].set(i, a.b.exists() ? combine(a.combination, x, b) : x);
    }
  });
}

void run(const Cpu& cpu, const NormArguments& a) {
  const u32 length = a.extent.length;
  cpu.for_each_row(a.extent, [&](const Place& at) {
    const auto input = [&](u32 i) { return a.residual.exists() ? a.x[at][i] + a.residual[at][i] : a.x[at][i]; };
    const float mean = a.kind == NormArguments::kLayer ? sum_over(length, input) / static_cast<float>(length) : 0;
    const float factor = a.factor_for(sum_over(length, [&](u32 i) { return (input(i) - mean) * (input(i) - mean); }));
    for (u32 i = 0; i < length; ++i) {
      const float sum = input(i);
      float y = (sum - mean) * factor;
      if (a.weight.exists()) y *= a.weight[at][i];
      if (a.bias.exists()) y += a.bias[at][i];
      a.y[at].set(i, y);
      if (a.sum.exists()) a.sum[at].set(i, sum);
      if (a.copy.exists()) a.copy[at].set(i, y);
    }
  });
}

void run(const Cpu& cpu, const SumArguments& a) {
  cpu.for_each_row(
      a.extent, [&](const Place& at) { a.y[at].set(0, sum_over(a.extent.length, [&](u32 i) { return a.x[at][i]; })); });
}

void run(const Cpu& cpu, const SoftmaxArguments& a) {
  cpu.for_each_row(a.extent, [&](const Place& at) {
    const float slope = a.alibi.slope(a.first_head + at.middle);
    softmax_over(
        a.extent.length, a.sinks.exists() ? a.sinks[at][0] : minus_infinity(),
        [&](u32 i) { return a.x[at][i] * a.scale + (a.mask.exists() ? slope * a.mask[at][i] : 0); },
        [&](u32 i, float value) { a.y[at].set(i, value); });
  });
}

void run(const Cpu& cpu, const TopKArguments& a) {
  const u32 length = a.extent.length;
  cpu.for_each_row(a.extent, [&](const Place& at) {
    std::array<float, TopKArguments::kMostScores> scores;
    for (u32 i = 0; i < length; ++i)
      scores[i] = a.scoring == TopKArguments::kBySigmoid ? sigmoid_of(a.x[at][i]) : a.x[at][i];
    if (a.scoring == TopKArguments::kBySoftmax)
      softmax_over(
          length, minus_infinity(), [&](u32 i) { return a.x[at][i]; }, [&](u32 i, float value) { scores[i] = value; });

    std::array<u32, TopKArguments::kMostScores> order;
    std::iota(order.begin(), order.begin() + length, 0);
    std::ranges::partial_sort(order.begin(), order.begin() + a.count, order.begin() + length, {},
                              [&](u32 i) { return std::pair(~a.key_of(scores[i], a.bias[at], i), i); });
    for (u32 rank = 0; rank < a.count; ++rank) a.indices[at].set(rank, static_cast<float>(order[rank]));
    if (!a.weights.exists()) return;

    const auto chosen = [&](u32 rank) { return scores[order[rank]]; };
    const auto store = [&](u32 rank, float weight) { a.weights[at].set(rank, weight * a.scale); };
    if (a.weighting == TopKArguments::kBySoftmax) return softmax_over(a.count, minus_infinity(), chosen, store);
    const float divisor = a.weighting == TopKArguments::kBySum ? greater(sum_over(a.count, chosen), a.least_sum) : 1;
    for (u32 rank = 0; rank < a.count; ++rank) store(rank, chosen(rank) / divisor);
  });
}

void gather(const Cpu& cpu, const RowsArguments& a) {
  cpu.for_each(a.extent.rows, a.extent.length, [&](u32 row) {
    const Place at = a.extent.place_of(row);
    const i64 index = a.index_at(at);
    if (index == RowIndices::kFaulty) cpu.report_index(a.report, a.piece.row_in_whole(row));
    for (u32 i = 0; i < a.extent.length; ++i) {
      const float value = index >= 0 ? a.table_row(at, index)[i] : (index == RowIndices::kNone ? 0 : NAN);
      a.values[at].set(i, a.addend.exists() ? value + a.addend[at][i] : value);
    }
  });
}

void scatter(const Cpu& cpu, const RowsArguments& a) {
  cpu.for_each(a.extent.rows, a.extent.length, [&](u32 row) {
    const Place at = a.extent.place_of(row);
    const i64 index = a.index_at(at);
    if (index == RowIndices::kFaulty) cpu.report_index(a.report, a.piece.row_in_whole(row));
    if (index < 0) return;
    const Row to = a.table_row(at, index);
    if (block_bytes_of(to.type) != 0) {
      for (u32 run = 0; run < a.extent.length / kRunLength; ++run) {
        RunValues values;
        for (u32 i = 0; i < kRunLength; ++i) values[i] = a.values[at][run * kRunLength + i];
        encode_run(values, to, run);
      }
    } else {
      for (u32 i = 0; i < a.extent.length; ++i) to.set(i, a.values[at][i]);
    }
  });
}

void run(const Cpu& cpu, const RopeArguments& a) {
  cpu.for_each(i64{a.batches} * a.tokens, i64{a.groups_of(1)} * a.parts[0].length, [&](u32 token) {
    for (const RopePart& part : a.parts) {
      Place at{token / a.tokens, token % a.tokens, 0};
      const bool is_cached = part.rows.indices.exists();
      const i64 row = is_cached ? part.rows.at(at) : 0;
      if (row == RowIndices::kFaulty) cpu.report_index(a.report, a.token_in_whole(at));
      for (; row >= 0 && at.inner < part.heads; ++at.inner)
        rotate_head(a, part, at, part.to[is_cached ? Place{0, static_cast<u32>(row), at.inner} : at]);
    }
  });
}

}  // namespace kernlet::llm
