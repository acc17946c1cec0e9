// What each kind of node needs, and how it is lowered. Every source of a node that a rule sees is addressable.
// The other functions whose names begin with "lower" take a node only if it begins their pattern, and say whether it
// did.
#pragma once

#include "packaging/ggml/lower/lowering.hpp"

namespace kernlet::ggml {

struct Rule {
  bool (*accepts)(const Tensor& node);
  void (*lower)(Lowering& lowering, const Tensor& node);
};

// elementwise.cpp
extern const Rule kCopyRule, kConcatRule, kRepeatRule, kFunctionRule, kArithmeticRule, kGateRule;
kl_llm_map_options gate_of(const Tensor& node);

// rows.cpp
extern const Rule kNormRule, kSumRule, kSoftmaxRule, kGetRowsRule, kSetRowsRule, kAddIdRule;
bool lower_sum_and_norm(Lowering& lowering, const Tensor& add);
// A mask may have more rows than there are tokens.
bool is_mask_for(const Tensor& mask, int64_t batches, int64_t heads);
Operand read_mask(Lowering& lowering, const Tensor* mask, int64_t tokens);
Operand read_sinks(Lowering& lowering, const Tensor* sinks);

// routing.cpp
extern const Rule kSortRule;
bool lower_router(Lowering& lowering, const Tensor& node);

// rope.cpp
extern const Rule kRopeRule;
bool lower_rope(Lowering& lowering, const Tensor& first);

// sequences.cpp
extern const Rule kAttentionRule, kConvolveRule, kDeltaNetRule;

// products.cpp and experts.cpp
extern const Rule kMulMatRule, kMulMatIdRule;
bool takes_bf16(const Tensor& node);

}  // namespace kernlet::ggml
