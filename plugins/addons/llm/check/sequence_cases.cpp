// Batched products, the convolution and the delta net.
#include "plugins/addons/llm/check/cases.hpp"

namespace kernlet::llm {
namespace {

void product_case(const RunCase& run, const char* name, const Index& x_shape, const Index& w_shape,
                  const Storage& storage, bool has_bias) {
  const Sample x(x_shape, {.order = kHeadsInsideTokens}, activations(1, 1e4));
  const Sample w(w_shape, storage, activations(2));
  const Sample bias = has_bias ? Sample({1, 1, 1, w_shape[2]}, {}, uniform(3, -1e6, 1e6)) : Sample();
  const Sample y({x_shape[0], x_shape[1], x_shape[2], w_shape[2]}, {});
  const auto wanted = [&](const Index& at) {
    double sum = bias.at(at);
    for (i64 i = 0; i < x_shape[3]; ++i)
      sum += x.at({at[0], at[1], at[2], i}) *
             w.at({at[0] * w_shape[0] / x_shape[0], at[1] * w_shape[1] / x_shape[1], at[3], i});
    return sum;
  };
  const kl_llm_rows_options options{sizeof(options), 0, storage.format};
  run({name, "product", {&y, &x, &w, &bias}, &options, {{KL_LLM_PRODUCT_Y, tabulate(y.shape(), wanted)}}, 5e-6});
}

void convolve_case(const RunCase& run, const Index& shape, i64 taps, const Storage& storage, int function) {
  const Sample x({shape[0], shape[1], shape[2] + taps - 1, shape[3]}, storage, activations(4));
  const Sample w({1, 1, taps, shape[3]}, storage, uniform(5, -1, 1));
  const Sample y(shape, {});
  const auto wanted = [&](const Index& at) {
    double sum = 0;
    for (i64 tap = 0; tap < taps; ++tap) sum += x.at({at[0], at[1], at[2] + tap, at[3]}) * w.at({0, 0, tap, at[3]});
    return activation_of(function, 0, 0, sum);
  };
  const kl_llm_map_options options{sizeof(options), 0, function, 0, 0, 0, 0};
  run({std::to_string(shape[2]) + " tokens",
       "convolve",
       {&y, &x, &w},
       &options,
       {{KL_LLM_CONVOLVE_Y, tabulate(shape, wanted)}},
       1e-6});
}

struct DeltaNet {
  const char* name;
  i64 tokens;
  i64 width;
  i64 value_width = width;
  i64 snapshots = 1;
  bool gates_columns = false;
};

void delta_net_case(const RunCase& run, const DeltaNet& net) {
  constexpr i64 kBatches = 2;
  constexpr i64 kHeads = 4;
  constexpr i64 kKeyHeads = 2;
  const double reach = 1.7 / std::sqrt(net.width);  // The keys have about unit length.
  const Sample q({kBatches, net.tokens, kKeyHeads, net.width}, {.gap = 4}, uniform(6, -reach, reach));
  const Sample k(q.shape(), {.order = kHeadsInsideTokens}, uniform(7, -reach, reach));
  const Sample v({kBatches, net.tokens, kHeads, net.value_width}, {}, activations(8));
  const Sample g({kBatches, net.tokens, kHeads, net.gates_columns ? net.width : 1}, {}, uniform(9, -0.3, 0));
  const Sample beta({kBatches, net.tokens, kHeads, 1}, {}, uniform(10, 0, 1));
  const Sample state({kBatches, 1, kHeads, net.value_width * net.width}, {}, uniform(11, -1, 1));
  const Sample snapshots({kBatches, net.snapshots, kHeads, net.value_width * net.width}, {.order = {1, 0, 2, 3}});
  const Sample& new_states = net.snapshots == 1 ? state : snapshots;
  const Sample y(v.shape(), {});

  std::vector<double> outputs = y.contents();
  std::vector<double> states = new_states.contents();
  for_each_index({kBatches, kHeads, net.value_width, 1}, [&](const Index& own) {
    const auto [batch, head, row, unused] = own;
    std::vector<double> s(net.width);
    for (i64 i = 0; i < net.width; ++i) s[i] = state.at({batch, 0, head, row * net.width + i});
    for (i64 token = 0; token < net.tokens; ++token) {
      double delta = v.at({batch, token, head, row});
      for (i64 i = 0; i < net.width; ++i) {
        s[i] *= std::exp(g.at({batch, token, head, i}));
        delta -= s[i] * k.at({batch, token, head % kKeyHeads, i});
      }
      double& output = outputs[((batch * net.tokens + token) * kHeads + head) * net.value_width + row] = 0;
      for (i64 i = 0; i < net.width; ++i) {
        s[i] += beta.at({batch, token, head, 0}) * delta * k.at({batch, token, head % kKeyHeads, i});
        output += s[i] * q.at({batch, token, head % kKeyHeads, i}) / std::sqrt(net.width);
      }
      if (const i64 back = net.tokens - 1 - token; back < net.snapshots)
        std::ranges::copy(
            s, &states[(((batch * net.snapshots + back) * kHeads + head) * net.value_width + row) * net.width]);
    }
  });
  run({net.name,
       "delta_net",
       {&y, &q, &k, &v, &g, &beta, &state, &new_states},
       nullptr,
       {{KL_LLM_DELTA_Y, outputs}, {KL_LLM_DELTA_NEW_STATES, states}},
       5e-6});
}

}  // namespace

void sequence_cases(const RunCase& run) {
  product_case(run, "a router", {1, 1, 1, 2880}, {1, 1, 5, 2880}, {}, true);
  product_case(run, "scores of grouped heads", {2, 4, 70, 64}, {1, 2, 75, 64},
               {.dtype = KL_F16, .order = kHeadsInsideTokens}, false);
  product_case(run, "an odd depth", {4, 1, 5, 531}, {2, 1, 8, 531}, {KL_BF16}, true);
  product_case(run, "an encoded cache", {1, 2, 3, 96}, {1, 1, 20, 96}, {.format = KL_FORMAT_Q8_0}, false);
  convolve_case(run, {1, 3, 1, 130}, 4, {.order = kTransposed}, KL_LLM_SILU);
  convolve_case(run, {1, 2, 150, 300}, 4, {.order = kTransposed}, KL_LLM_IDENTITY);
  convolve_case(run, {2, 1, 9, 5}, 3, {KL_BF16}, KL_LLM_SILU);
  delta_net_case(run, {.name = "decoding", .tokens = 1, .width = 128});
  delta_net_case(run, {.name = "a prompt", .tokens = 40, .width = 64, .value_width = 20});
  delta_net_case(run, {.name = "snapshots", .tokens = 3, .width = 18, .snapshots = 4});
  delta_net_case(run, {.name = "a gate for each column",
                       .tokens = 5,
                       .width = 256,
                       .value_width = 8,
                       .snapshots = 2,
                       .gates_columns = true});
}

}  // namespace kernlet::llm
