// Sorts, and the whole router of a layer of experts.
#include <algorithm>
#include <cmath>

#include "packaging/ggml/lower/rules.hpp"

namespace kernlet::ggml {
namespace {

constexpr int32_t kDescending = 1;

bool is_plain_softmax(const Tensor& node) {
  return op_of(node) == Op::kSoftmax && node.src[1] == nullptr && node.src[2] == nullptr && node.real(0) == 1;
}

// [softmax or sigmoid] -> [add a bias] -> argsort -> a view of its first columns -> get_rows of the scores.
struct Router {
  Group group;
  const Tensor* x = nullptr;
  const Tensor* bias = nullptr;
  const Tensor* choices = nullptr;
  kl_llm_top_k_options options = {};
};

const Tensor* reader_of(const Dataflow& flow, const Tensor& tensor, Op op) {
  const Nodes& readers = flow.readers_of(tensor);
  const auto found = std::ranges::find(readers, op, [](const Tensor* reader) { return op_of(*reader); });
  return found != readers.end() ? *found : nullptr;
}

std::optional<Router> match_choice(const Dataflow& flow, const Tensor& first) {
  Router router{{{&first}}, first.src[0]};
  const Tensor* scores = &first;
  const Tensor* sort = &first;
  if (op_of(first) == Op::kArgsort) {
    scores = first.src[0];
  } else {
    router.options.scoring = is_plain_softmax(first) ? KL_LLM_BY_SOFTMAX : KL_LLM_BY_SIGMOID;
    if (!is_plain_softmax(first) && (op_of(first) != Op::kFunction || info_of(first).variant != KL_LLM_SIGMOID))
      return std::nullopt;
    const Tensor* biased = reader_of(flow, first, Op::kAdd);
    if (biased != nullptr) {
      router.bias = biased->src[1];
      if (biased->src[0] != scores || &router.bias->root() == scores || !broadcasts_to(*router.bias, shape_of(first)))
        return std::nullopt;
      router.group = router.group.then(biased);
    }
    sort = reader_of(flow, router.group.last(), Op::kArgsort);
    if (sort == nullptr || sort->src[0] != &router.group.last()) return std::nullopt;
    router.group = router.group.then(sort);
  }

  const Tensor* chosen = reader_of(flow, *sort, Op::kGetRows);
  if (chosen == nullptr || sort->parameters[0] != kDescending || scores->rows() != scores->ne[1] || !is_f32(*scores))
    return std::nullopt;
  const Tensor* choices = router.choices = chosen->src[1];
  const bool are_first_columns = choices->view_src == sort && choices->view_offset == 0 &&
                                 choices->nb[0] == sort->nb[0] && choices->nb[1] == sort->nb[1] &&
                                 choices->rows() == choices->ne[1] && choices->ne[1] == sort->ne[1];
  const auto reads_only_choices = [&](const Tensor* reader) {
    return std::ranges::all_of(reader->src, [&](const Tensor* source) {
      return source == nullptr || source == choices || &source->root() != sort;
    });
  };
  if (!are_first_columns || !is_all_of(*chosen->src[0], *scores) ||
      shape_of(*chosen->src[0]) != Lengths{1, scores->ne[1], scores->ne[0], 1} || !flow.is_private(*sort) ||
      !flow.is_written_once(*sort) || !std::ranges::all_of(flow.all_readers_of(*sort), reads_only_choices))
    return std::nullopt;
  router.group = router.group.beside({{chosen}});
  return router;
}

// The chosen scores may go on to a softmax, or be divided by their clamped sum, and then be scaled.
void take_weighting(const Lowering& lowering, Router& router) {
  const Dataflow& flow = lowering.flow();
  const Tensor& chosen = router.group.last();
  const auto has_rows_of_choices = [&](const Tensor& tensor) {
    return is_all_of(tensor, chosen) && tensor.ne[0] == router.choices->ne[0];
  };
  if (lowering.extend(router.group, Op::kSoftmax, [&](const Tensor& next) {
        return is_plain_softmax(next) && has_rows_of_choices(*next.src[0]);
      }) != nullptr) {
    router.options.weighting = KL_LLM_BY_SOFTMAX;
  } else if (const Tensor* sum = reader_of(flow, chosen, Op::kSumRows);
             sum != nullptr && has_rows_of_choices(*sum->src[0])) {
    Group group = router.group.then(sum);
    const Tensor* clamp = flow.next(sum, Op::kClamp);
    if (clamp != nullptr) group = group.then(clamp);
    const Tensor* quotient = flow.next(&group.last(), Op::kDivide);
    const bool only_raises = clamp == nullptr || (clamp->src[0] == sum && clamp->real(1) == INFINITY);
    if (!only_raises || quotient == nullptr || quotient->src[0] != sum->src[0] || quotient->src[1] != &group.last() ||
        !lowering.can_fuse(group.then(quotient)))
      return;
    router.group = group.then(quotient);
    router.options.weighting = KL_LLM_BY_SUM;
    router.options.least_sum = clamp != nullptr ? clamp->real(0) : -INFINITY;
  }
  const Tensor& weights = router.group.last();
  const auto is_plain_scale = [&](const Tensor& next) {
    return is_all_of(*next.src[0], weights) && next.real(0) != 0 && next.real(1) == 0;
  };
  if (const Tensor* scale = lowering.extend(router.group, Op::kScale, is_plain_scale))
    router.options.scale = scale->real(0);
}

bool accepts_sort(const Tensor& node) {
  return is_float(*node.src[0]) && node.src[0]->ne[0] <= KL_LLM_MOST_SCORES &&
         (node.parameters[0] == 0 || node.parameters[0] == kDescending);
}

void lower_sort(Lowering& lowering, const Tensor& node) {
  const bool is_argsort = op_of(node) == Op::kArgsort;
  if (is_argsort && lower_router(lowering, node)) return;
  kl_llm_top_k_options options{};
  options.flags = is_argsort && node.parameters[0] != kDescending ? KL_LLM_SMALLEST_FIRST : 0;
  lowering.add(KL_LLM_TOP_K, {lowering.read(node.src[0]), {}, lowering.write(node), {}}, options);
}

}  // namespace

// Only the choices are written, and not the whole sorted order. For products they are packed, as those take them.
bool lower_router(Lowering& lowering, const Tensor& node) {
  std::optional<Router> router = match_choice(lowering.flow(), node);
  if (!router || !lowering.can_fuse(router->group)) return false;
  take_weighting(lowering, *router);
  lowering.begin(router->group);
  const Lengths shape = shape_of(*router->choices);
  const bool has_products = reader_of(lowering.flow(), *router->choices, Op::kMulMatId) != nullptr;
  const Operand choices = has_products
                              ? lowering.temporary(View::packed(KL_I32, shape), {home_of(router->choices->root())})
                              : lowering.write(*router->choices);
  if (has_products) lowering.replace(*router->choices, choices);
  lowering.add(KL_LLM_TOP_K,
               {lowering.read(router->x), lowering.read(router->bias), choices,
                lowering.write(router->group.last()).as(View::packed(KL_F32, shape))},
               router->options);
  return true;
}

constexpr Rule kSortRule{accepts_sort, lower_sort};

}  // namespace kernlet::ggml
