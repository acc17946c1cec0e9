// What mixes the tokens of a sequence: attention, the convolution and the delta net.
#include <algorithm>
#include <cmath>

#include "packaging/ggml/host/host.hpp"
#include "packaging/ggml/lower/rules.hpp"

namespace kernlet::ggml {
namespace {

bool accepts_attention(const Tensor& node) {
  const Tensor& q = *node.src[0];
  const Tensor& k = *node.src[1];
  const Tensor& v = *node.src[2];
  const Tensor* mask = node.src[3];
  const Tensor* sinks = node.src[4];
  const bool has_types = is_float(node) && is_float(q) && type_of(k).is_for_caches() && type_of(v).is_for_caches() &&
                         (sinks == nullptr || is_float(*sinks));
  const bool has_shapes = q.ne[0] > 0 && q.ne[0] <= KL_LLM_MOST_KEY_WIDTH && v.ne[0] <= KL_LLM_MOST_VALUE_WIDTH &&
                          k.ne[2] > 0 && q.ne[2] % k.ne[2] == 0 && v.ne[1] == k.ne[1] && v.ne[2] == k.ne[2] &&
                          k.ne[3] == q.ne[3] && v.ne[3] == q.ne[3];
  const bool has_mask = mask == nullptr || (type_of(*mask).dtype == KL_F16 && mask->ne[0] == k.ne[1] &&
                                            mask->ne[1] >= q.ne[1] && is_mask_for(*mask, q.ne[3], q.ne[2]));
  return has_types && has_shapes && has_mask && std::isnormal(node.real(0)) && node.real(1) >= 0 && node.real(2) >= 0;
}

// ggml's result has the heads inside the tokens.
void lower_attention(Lowering& lowering, const Tensor& node) {
  const Operand k = lowering.read(node.src[1]);
  const Operand v = lowering.read(node.src[2]);
  const Operand y = lowering.write_either(node);
  lowering.add(KL_LLM_ATTENTION,
               {lowering.read(node.src[0]), k, v, read_mask(lowering, node.src[3], node.src[0]->ne[1]),
                read_sinks(lowering, node.src[4]), y.as(y.view.permuted({0, 2, 1, 3}))},
               kl_llm_attention_options{0, 0, k.format, v.format, node.real(0), node.real(1), node.real(2)});
}

bool accepts_convolution(const Tensor& node) {
  return is_float(node) && is_float(*node.src[0]) && is_float(*node.src[1]);
}

// ggml has the tokens and the taps innermost.
void lower_convolution(Lowering& lowering, const Tensor& node) {
  Group group{{&node}};
  kl_llm_map_options options{};
  if (const Tensor* function =
          lowering.extend(group, Op::kFunction, [&](const Tensor& next) { return next.src[0] == &node; })) {
    options.function = info_of(*function).variant;
    options.alpha = info_of(*function).alpha;
  }
  lowering.begin(group);
  const auto transposed = [&](const Tensor* tensor) {
    const Operand given = lowering.read(tensor);
    return given.as(given.view.permuted({0, 1, 3, 2}));
  };
  lowering.add(KL_LLM_CONVOLVE, {lowering.write(group.last()), transposed(node.src[0]), transposed(node.src[1])},
               options);
}

// The result is y, and then this many snapshots of the states.
int64_t snapshots_of(const Tensor& node) {
  const Tensor& v = *node.src[2];
  return (node.count() - v.count()) / (v.ne[0] * v.ne[0] * v.ne[1] * v.ne[3]);
}

// Before ggml 0.10 the state was transposed, and the heads shared their keys in another order. Snapshots have had their
// present order since their number has been a parameter.
bool accepts_delta_net(const Tensor& node) {
  const Tensor& k = *node.src[1];
  const Tensor& v = *node.src[2];
  const Tensor& state = *node.src[5];
  const auto is_usable = [](const Tensor* source) { return source == nullptr || is_f32(*source); };
  if (!Host::get().is_at_least(0, 10) || !std::ranges::all_of(node.src, is_usable) || v.count() == 0 || k.count() == 0)
    return false;
  const Lengths each_head = {v.ne[3], v.ne[2], v.ne[1], 1};
  return k.ne[0] == v.ne[0] && k.ne[0] <= KL_LLM_MOST_STATE_WIDTH && v.ne[1] % k.ne[1] == 0 && k.ne[2] == v.ne[2] &&
         k.ne[3] == v.ne[3] && have_same_shape(*node.src[0], k) &&
         (shape_of(*node.src[3]) == each_head || have_same_shape(*node.src[3], v)) &&
         shape_of(*node.src[4]) == each_head && is_contiguous(state) &&
         state.count() == v.ne[0] * v.ne[0] * v.ne[1] * v.ne[3] &&
         snapshots_of(node) == std::max(node.parameters[0], 1);
}

void lower_delta_net(Lowering& lowering, const Tensor& node) {
  const Tensor& v = *node.src[2];
  const auto states = [&](int64_t snapshots) {
    return View::packed(KL_F32, {snapshots, v.ne[3], v.ne[1], v.ne[0] * v.ne[0]}).permuted({1, 0, 2, 3});
  };
  const Operand y = lowering.write(node).as(View::packed(KL_F32, shape_of(v)));
  lowering.add(KL_LLM_DELTA_NET,
               {y, lowering.read(node.src[0]), lowering.read(node.src[1]), lowering.read(&v),
                lowering.read(node.src[3]), lowering.read(node.src[4]), lowering.read(node.src[5]).as(states(1)),
                y.advanced(KL_MAX_AXES - 1, v.count()).as(states(snapshots_of(node)))},
               kl_llm_delta_options{});
}

}  // namespace

constexpr Rule kAttentionRule{accepts_attention, lower_attention};
constexpr Rule kConvolveRule{accepts_convolution, lower_convolution};
constexpr Rule kDeltaNetRule{accepts_delta_net, lower_delta_net};

}  // namespace kernlet::ggml
