// The operations that sum over tokens or over columns. None allocates, as in rows.cpp.
#include "plugins/addons/llm/cpu/kernels.hpp"

namespace kernlet::llm {
namespace {

// Calls `visit` with each of a row's first `count` columns and its value. It decides the type only once.
template <class Visitor>
void for_each_value(const Row& row, u32 count, const Visitor& visit) {
  if (!is_float_dtype(row.type)) {
    for (u32 i = 0; i < count; ++i) visit(i, row[i]);
    return;
  }
  with_float_type(row.type, [&]<class T>(T) {
    for (u32 i = 0; i < count; ++i) visit(i, reinterpret_cast<const T*>(row.data + i * row.stride)->widen());
  });
}

// An online softmax, key by key. The sink is a key whose value is zero.
void attend(const AttentionArguments& a, u32 batch, u32 kv_head, const Place& at) {
  std::array<float, AttentionArguments::kMostKeyWidth> q;
  std::array<float, AttentionArguments::kMostValueWidth> y{};
  for_each_value(a.q[at], a.key_width, [&](u32 i, float value) { q[i] = value; });
  const float slope = a.alibi.slope(at.middle);
  float highest = a.sinks.exists() ? a.sinks[at][0] : minus_infinity();
  float sum = highest == minus_infinity() ? 0 : 1;
  for (u32 key = 0; key < a.keys; ++key) {
    const float mask = a.mask.exists() ? a.mask[at][key] : 0;
    if (mask == minus_infinity()) continue;
    float score = 0;
    for_each_value(a.k[{batch, kv_head, key}], a.key_width, [&](u32 i, float value) { score += q[i] * value; });
    score *= a.scale;
    if (a.softcap != 0) score = a.softcap * std::tanh(score / a.softcap);
    score += slope * mask;
    const float kept = score > highest ? std::exp(highest - score) : 1;
    highest = std::max(highest, score);
    const float weight = std::exp(score - highest);
    sum = sum * kept + weight;
    for_each_value(a.v[{batch, kv_head, key}], a.value_width,
                   [&](u32 i, float value) { y[i] = y[i] * kept + weight * value; });
  }
  for (u32 i = 0; i < a.value_width; ++i) a.y[at].set(i, sum == 0 ? 0 : y[i] / sum);
}

// The rows of a state are independent of each other.
void run_state_row(const DeltaNetArguments& a, u32 batch, u32 head, u32 row) {
  std::array<float, DeltaNetArguments::kMostWidth> state;
  for (u32 i = 0; i < a.width; ++i) state[i] = a.state[{batch, 0, head}][row * a.width + i];
  for (u32 token = 0; token < a.tokens; ++token) {
    const Place at{batch, token, head};
    const Place shared{batch, token, head % a.key_heads};
    const float decay = std::exp(a.g[at][0]);
    float recalled = 0;
    for_each_value(a.k[shared], a.width, [&](u32 i, float k) {
      state[i] *= a.gates_columns ? std::exp(a.g[at][i]) : decay;
      recalled += state[i] * k;
    });
    const float delta = (a.v[at][row] - recalled) * a.beta[at][0];
    for_each_value(a.k[shared], a.width, [&](u32 i, float k) { state[i] += delta * k; });
    float y = 0;
    for_each_value(a.q[shared], a.width, [&](u32 i, float q) { y += state[i] * q; });
    a.y[at].set(row, y * a.scale);
    if (const u32 back = a.tokens - 1 - token; back < a.snapshots) {
      for (u32 i = 0; i < a.width; ++i) a.new_states[{batch, back, head}].set(row * a.width + i, state[i]);
    }
  }
}

}  // namespace

void run(const Cpu& cpu, const AttentionArguments& a) {
  cpu.for_each(a.all_rows(), i64{a.keys} * a.key_width, [&](u32 row) {
    const u32 batch = row / a.rows / a.kv_heads;
    const u32 kv_head = row / a.rows % a.kv_heads;
    attend(a, batch, kv_head, a.place_of(batch, kv_head, row % a.rows));
  });
}

void run(const Cpu& cpu, const ProductArguments& a) {
  cpu.for_each(a.extent.rows, i64{a.extent.length} * a.depth, [&](u32 row) {
    const Place at = a.extent.place_of(row);
    const Row x = a.x[at];
    for (u32 column = 0; column < a.extent.length; ++column) {
      double sum = a.bias.exists() ? a.bias[at][column] : 0;
      for_each_value(a.w[a.w_place(at, column)], a.depth, [&](u32 i, float w) { sum += w * x[i]; });
      a.y[at].set(column, static_cast<float>(sum));
    }
  });
}

void run(const Cpu& cpu, const ConvolveArguments& a) {
  cpu.for_each_row(a.extent, [&](const Place& at) {
    for (u32 channel = 0; channel < a.extent.length; ++channel) a.y[at].set(channel, a.output(at, channel));
  });
}

void run(const Cpu& cpu, const DeltaNetArguments& a) {
  cpu.for_each(i64{a.batches} * a.heads, i64{a.tokens} * a.width * a.value_width, [&](u32 head) {
    for (u32 row = 0; row < a.value_width; ++row) run_state_row(a, head / a.heads, head % a.heads, row);
  });
}

}  // namespace kernlet::llm
