// RoPE, with the norms before it and the writes to the KV cache after it.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "packaging/ggml/lower/rules.hpp"

namespace kernlet::ggml {
namespace {

enum Parameter : uint8_t {
  kWidth = 1,
  kMode,
  kKeepsFractions,
  kTrainedLength,
  kBase,
  kScale,
  kYarnShare,
  kMagnitude,
  kFastTurns,
  kSlowTurns,
  kSections,
  kOffset = 15
};

std::optional<int32_t> mode_of(const Tensor& rope) {
  const std::pair<int32_t, int32_t> modes[] = {{0, KL_LLM_ROPE_NEIGHBOURS},
                                               {2, KL_LLM_ROPE_HALVES},
                                               {8, KL_LLM_ROPE_SECTIONS},
                                               {40, KL_LLM_ROPE_INTERLEAVED},
                                               {24, KL_LLM_ROPE_VISION}};
  for (const auto& [ggml, own] : modes) {
    if (rope.parameters[kMode] == ggml) return own;
  }
  return std::nullopt;
}

kl_llm_rope_options options_of(const Tensor& rope) {
  kl_llm_rope_options options{};
  options.flags = info_of(rope).variant;
  options.mode = mode_of(rope).value_or(0);
  options.width = rope.parameters[kWidth] * (options.mode == KL_LLM_ROPE_VISION ? 2 : 1);
  options.offset = rope.parameters[kOffset];
  std::copy_n(&rope.parameters[kSections], 4, options.sections);
  options.base = rope.real(kBase);
  options.position_scale = rope.real(kScale);
  options.magnitude = rope.real(kMagnitude);
  options.yarn_share = rope.real(kYarnShare);
  if (options.yarn_share == 0) return options;

  // YaRN's ramp lies between the pairs that make so many turns over the trained length.
  const auto width = static_cast<float>(rope.parameters[kWidth]);
  const auto pair_with = [&](float turns) {
    return width *
           std::log(static_cast<float>(rope.parameters[kTrainedLength]) / (turns * 2 * std::numbers::pi_v<float>)) /
           (2 * std::log(options.base));
  };
  const float low = pair_with(rope.real(kFastTurns));
  const float high = pair_with(rope.real(kSlowTurns));
  const bool rounds = rope.parameters[kKeepsFractions] == 0;
  options.yarn_low = std::max(0.0F, rounds ? std::floor(low) : low);
  options.yarn_high = std::min(width - 1, rounds ? std::ceil(high) : high);
  options.magnitude *= 1 + 0.1F * std::log(1 / options.position_scale);
  return options;
}

bool accepts_rope(const Tensor& node) {
  const kl_llm_rope_options options = options_of(node);
  const Tensor* factors = node.src[2];
  const bool has_sections = options.mode < KL_LLM_ROPE_SECTIONS || std::ranges::max(options.sections) > 0;
  const bool has_columns = options.width > 0 && options.offset >= 0 &&
                           (options.width | options.offset | node.ne[0]) % 2 == 0 &&
                           options.width <= node.ne[0] - options.offset;
  return mode_of(node) && is_float(node) && has_columns && has_sections && std::ranges::min(options.sections) >= 0 &&
         std::ranges::max(options.sections) <= node.ne[0] && options.base > 0 && options.position_scale != 0 &&
         options.magnitude != 0 && type_of(*node.src[1]).dtype == KL_I32 && is_contiguous(*node.src[1]) &&
         (factors == nullptr || (is_float(*factors) && factors->rows() == 1 && factors->ne[0] >= options.width / 2));
}

// [RMS norm -> weight] -> RoPE.
struct Heads {
  Group group;
  const Tensor* x;
  const Tensor* rope;
  const Tensor* weight = nullptr;
  float epsilon = 0;
};

std::optional<Heads> match_heads(const Dataflow& flow, const Tensor& first) {
  if (op_of(first) == Op::kRope) return Heads{{{&first}}, first.src[0], &first};
  if (op_of(first) != Op::kNorm || info_of(first).variant != KL_LLM_RMS_NORM || !is_f32(first)) return std::nullopt;
  const Tensor* product = flow.next(&first, Op::kMultiply);
  const Tensor* rope = flow.next(product, Op::kRope);
  if (rope == nullptr || product->src[0] != &first || rope->src[0] != product) return std::nullopt;
  const Tensor* weight = product->src[1];
  if (weight->ne[0] != first.ne[0] || !broadcasts_to(*weight, shape_of(first)) || &weight->root() == &first)
    return std::nullopt;
  return Heads{{{&first, product, rope}}, first.src[0], rope, weight, first.real(0)};
}

// A set_rows that puts each token's floats in one row of a cache of floats.
bool stores_tokens(const Tensor& store, int64_t tokens) {
  if (op_of(store) != Op::kSetRows) return false;
  const Tensor& x = *store.src[0];
  return is_float(store) && x.rows() == tokens && x.ne[1] == tokens &&
         x.nb[0] == static_cast<size_t>(type_of(x).block_bytes) &&
         store.nb[0] == static_cast<size_t>(type_of(store).block_bytes) && store.src[1]->count() == tokens;
}

const Tensor* store_after(const Dataflow& flow, const Heads& heads) {
  const Tensor* store = flow.next(heads.rope, Op::kSetRows);
  const bool fits = store != nullptr && is_f32(*heads.rope) && is_all_of(*store->src[0], *heads.rope) &&
                    stores_tokens(*store, heads.rope->ne[2]);
  return fits ? store : nullptr;
}

bool turn_alike(const Heads& a, const Heads& b) {
  return std::ranges::equal(a.rope->parameters, b.rope->parameters) && a.rope->op == b.rope->op &&
         a.rope->src[1] == b.rope->src[1] && a.rope->src[2] == b.rope->src[2] && a.rope->ne[0] == b.rope->ne[0] &&
         a.rope->ne[2] == b.rope->ne[2] && a.rope->ne[3] == 1 && b.rope->ne[3] == 1 &&
         (a.weight == nullptr || b.weight == nullptr || a.epsilon == b.epsilon);
}

// The rows of a token, and the cache, with `width` values in each head.
void put_store(Lowering& lowering, const Tensor& store, int64_t width, Operand& rows, Operand& cache) {
  rows = lowering.read(store.src[1]);
  rows.view = rows.view.permuted({0, 3, 1, 2});
  cache = lowering.write(store);
  cache.view = {cache.view.dtype, {1, store.ne[1], store.ne[0] / width, width}, {0, cache.view.strides[2], width, 1}};
}

struct Launch {
  Group group;
  Heads q;
  std::optional<Heads> k = {};
  const Tensor* k_store = nullptr;
  const Tensor* v_store = nullptr;
};

void add_launch(Lowering& lowering, const Launch& launch) {
  lowering.begin(launch.group);
  const Tensor& rope = *launch.q.rope;
  kl_llm_rope_options options = options_of(rope);
  options.epsilon = launch.k && launch.k->weight != nullptr ? launch.k->epsilon : launch.q.epsilon;
  const int64_t tokens = rope.ne[2];
  std::vector<Operand> operands(KL_LLM_ROPE_OPERANDS);
  operands[KL_LLM_ROPE_Q] = lowering.read(launch.q.x);
  operands[KL_LLM_ROPE_Q_WEIGHT] = lowering.read(launch.q.weight);
  operands[KL_LLM_ROPE_POSITIONS] =
      lowering.read(rope.src[1])
          .as({KL_I32, {1, tokens, 1, options.mode >= KL_LLM_ROPE_SECTIONS ? 4 : 1}, {0, 1, 0, tokens}});
  operands[KL_LLM_ROPE_FACTORS] = lowering.read(rope.src[2]);
  operands[KL_LLM_ROPE_Y] = lowering.write(rope);
  if (launch.k) {
    operands[KL_LLM_ROPE_K] = lowering.read(launch.k->x);
    operands[KL_LLM_ROPE_K_WEIGHT] = lowering.read(launch.k->weight);
    put_store(lowering, *launch.k_store, rope.ne[0], operands[KL_LLM_ROPE_K_ROWS], operands[KL_LLM_ROPE_K_CACHE]);
  }
  if (launch.v_store != nullptr) {
    const int64_t width = rope.ne[0];
    const Operand v = lowering.read(launch.v_store->src[0]);
    operands[KL_LLM_ROPE_V] =
        v.as({v.view.dtype, {1, tokens, v.view.shape[3] / width, width}, {0, v.view.strides[2], width, 1}});
    put_store(lowering, *launch.v_store, width, operands[KL_LLM_ROPE_V_ROWS], operands[KL_LLM_ROPE_V_CACHE]);
  }
  lowering.add(KL_LLM_ROPE, operands, options, {{KL_LLM_ROPE_Y, KL_LLM_ROPE_Q}});
}

// Of two heads that turn alike, the keys are those that go to the cache.
void take_partner(const Lowering& lowering, Launch& launch) {
  const Dataflow& flow = lowering.flow();
  const Nodes pending = flow.pending_after(*launch.group.nodes[0]);
  for (const Tensor* node : pending) {
    const std::optional<Heads> other = match_heads(flow, *node);
    if (!other || other->rope == launch.q.rope || !turn_alike(launch.q, *other)) continue;
    const bool keys_come_first = store_after(flow, launch.q) != nullptr;
    const Heads keys = keys_come_first ? launch.q : *other;
    const Tensor* store = store_after(flow, keys);
    if (store == nullptr || &other->x->root() == launch.q.rope) return;
    const Group both =
        keys_come_first ? launch.group.then(store).beside(other->group) : launch.group.beside(other->group.then(store));
    if (!lowering.can_fuse(both)) return;
    launch = {both, keys_come_first ? *other : launch.q, keys, store};
    break;
  }
  if (!launch.k) return;

  // The values must not be a result of this same launch.
  for (const Tensor* node : pending) {
    if (node == launch.k_store || !stores_tokens(*node, launch.q.rope->ne[2]) ||
        node->ne[0] % launch.q.rope->ne[0] != 0 || &node->root() == &launch.k_store->root() ||
        std::ranges::count(launch.group.nodes, &node->src[0]->root()) > 0 ||
        !lowering.can_fuse(launch.group.beside({{node}})))
      continue;
    launch.group = launch.group.beside({{node}});
    launch.v_store = node;
    return;
  }
}

}  // namespace

bool lower_rope(Lowering& lowering, const Tensor& first) {
  const std::optional<Heads> heads = match_heads(lowering.flow(), first);
  if (!heads || (heads->weight != nullptr && !lowering.can_fuse(heads->group))) return false;
  Launch launch{heads->group, *heads};
  take_partner(lowering, launch);
  add_launch(lowering, launch);
  return true;
}

constexpr Rule kRopeRule{accepts_rope, [](Lowering& lowering, const Tensor& node) { lower_rope(lowering, node); }};

}  // namespace kernlet::ggml
