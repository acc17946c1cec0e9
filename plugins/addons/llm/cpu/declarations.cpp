// What the host library declares to the core.
#include "plugins/addons/llm/check/cases.hpp"
#include "plugins/addons/llm/cpu/checks.hpp"
#include "plugins/addons/llm/cpu/kernels.hpp"

namespace kernlet::llm {
namespace {

// Masks of axes, outermost first.
constexpr uint32_t kOuter = 1;
constexpr uint32_t kMiddle = 2;
constexpr uint32_t kInner = 4;
constexpr uint32_t kLast = 8;
constexpr uint32_t kAll = kOuter | kMiddle | kInner | kLast;

// Builds an operand's declaration. It begins as an input of floats that has the shape of the work.
class Declared {
 public:
  constexpr explicit Declared(const char* name) : declaration_{name, KL_READ, 0, 0, 0, {KL_F32, KL_F16, KL_BF16}} {}

  [[nodiscard]] constexpr Declared of(std::initializer_list<int32_t> dtypes) const {
    Declared changed = *this;
    std::ranges::fill(changed.declaration_.dtypes, 0);
    std::ranges::copy(dtypes, changed.declaration_.dtypes);
    return changed;
  }
  [[nodiscard]] constexpr Declared numbers() const { return of({KL_F32, KL_F16, KL_BF16, KL_I32, KL_U8, KL_U16}); }
  [[nodiscard]] constexpr Declared cache() const { return of({KL_F32, KL_F16, KL_BF16, KL_U8}); }
  [[nodiscard]] constexpr Declared indices() const { return of({KL_I32, KL_I64}); }
  [[nodiscard]] constexpr Declared optional() const {
    return with(&kl_operand_declaration::flags, KL_OPERAND_OPTIONAL);
  }
  [[nodiscard]] constexpr Declared broadcast() const {
    return with(&kl_operand_declaration::flags, KL_OPERAND_BROADCAST);
  }
  [[nodiscard]] constexpr Declared own(uint32_t axes) const { return with(&kl_operand_declaration::own_axes, axes); }
  [[nodiscard]] constexpr Declared updated() const { return with(&kl_operand_declaration::access, KL_UPDATE); }
  [[nodiscard]] constexpr Declared written() const { return with(&kl_operand_declaration::access, KL_WRITE); }
  [[nodiscard]] constexpr Declared may_be(std::initializer_list<int> operands) const {
    Declared changed = *this;
    for (const int operand : operands) changed.declaration_.in_place |= 1U << operand;
    return changed;
  }

  constexpr operator kl_operand_declaration() const { return declaration_; }  // NOLINT(google-explicit-constructor)

 private:
  [[nodiscard]] constexpr Declared with(uint32_t kl_operand_declaration::* field, uint32_t bits) const {
    Declared changed = *this;
    changed.declaration_.*field |= bits;
    return changed;
  }

  kl_operand_declaration declaration_;
};

constexpr Declared extra(const char* name) { return Declared(name).optional().broadcast(); }
constexpr Declared norm_output(const char* name) {
  return Declared(name).written().may_be({KL_LLM_NORM_X, KL_LLM_NORM_RESIDUAL, KL_LLM_NORM_BIAS});
}
constexpr Declared f32(const char* name) { return Declared(name).of({KL_F32}); }

// Each is in the order of kernlet/llm.h.
constexpr kl_operand_declaration kMap[KL_LLM_MAP_OPERANDS] = {
    Declared("y").numbers().written().may_be({KL_LLM_MAP_X, KL_LLM_MAP_B}), extra("x").numbers(), extra("b").numbers()};
constexpr kl_operand_declaration kNorm[KL_LLM_NORM_OPERANDS] = {Declared("x"),
                                                                extra("residual"),
                                                                extra("weight"),
                                                                extra("bias"),
                                                                norm_output("y"),
                                                                norm_output("sum").optional(),
                                                                norm_output("copy").optional()};
constexpr kl_operand_declaration kSum[KL_LLM_SUM_OPERANDS] = {Declared("x"), Declared("y").written().own(kLast)};
constexpr kl_operand_declaration kSoftmax[KL_LLM_SOFTMAX_OPERANDS] = {
    Declared("x"), extra("mask"), extra("sinks").own(kLast), Declared("y").written().may_be({KL_LLM_SOFTMAX_X})};
constexpr kl_operand_declaration kTopK[KL_LLM_TOP_K_OPERANDS] = {Declared("x"), extra("bias"),
                                                                 Declared("indices").of({KL_I32}).written().own(kLast),
                                                                 Declared("weights").optional().written().own(kLast)};
constexpr kl_operand_declaration kGather[KL_LLM_GATHER_OPERANDS] = {
    Declared("y").written().may_be({KL_LLM_GATHER_ADDEND}), Declared("table").cache().broadcast().own(kInner | kLast),
    extra("indices").indices().own(kLast), extra("addend")};
constexpr kl_operand_declaration kScatter[KL_LLM_SCATTER_OPERANDS] = {
    Declared("x"), Declared("table").cache().updated().own(kInner | kLast), extra("indices").indices().own(kLast)};
constexpr kl_operand_declaration kRope[KL_LLM_ROPE_OPERANDS] = {
    Declared("q"),
    extra("q_weight"),
    Declared("positions").of({KL_I32}).broadcast().own(kInner | kLast),
    extra("factors").own(kInner | kLast),
    Declared("y").written().may_be({KL_LLM_ROPE_Q}),
    Declared("k").optional().own(kInner),
    extra("k_weight").own(kInner),
    extra("k_rows").indices().own(kInner | kLast),
    Declared("k_cache").optional().updated().own(kAll),
    Declared("v").optional().own(kInner | kLast),
    extra("v_rows").indices().own(kInner | kLast),
    Declared("v_cache").optional().updated().own(kAll)};
constexpr kl_operand_declaration kAttention[KL_LLM_ATTENTION_OPERANDS] = {
    Declared("q"),
    Declared("k").cache().broadcast().own(kMiddle | kInner | kLast),
    Declared("v").cache().broadcast().own(kMiddle | kInner | kLast),
    extra("mask").of({KL_F16}).own(kLast),
    extra("sinks").own(kLast),
    Declared("y").written().own(kLast)};
constexpr kl_operand_declaration kProduct[KL_LLM_PRODUCT_OPERANDS] = {Declared("y").written(), Declared("x").own(kLast),
                                                                      Declared("w").cache().own(kAll), extra("bias")};
constexpr Declared of_token(const char* name) { return Declared(name).of({KL_F32}).optional().own(kInner | kLast); }
constexpr Declared of_layer(const char* name) { return Declared(name).of({KL_F32}).optional().own(kAll); }
constexpr kl_operand_declaration kProject[KL_LLM_PROJECT_OPERANDS] = {
    f32("x"),
    of_layer("norm_weight"),
    of_token("residual"),
    of_token("indices").indices(),
    of_token("routing"),
    Declared("w[0]").cache().own(kAll),
    of_layer("w[1]").cache(),
    of_layer("w[2]").cache(),
    of_layer("bias[0]"),
    of_layer("bias[1]"),
    of_layer("bias[2]"),
    f32("y[0]").own(kInner | kLast).written().may_be({KL_LLM_PROJECT_RESIDUAL}),
    of_token("y[1]").written(),
    of_token("y[2]").written()};
constexpr kl_operand_declaration kConvolve[KL_LLM_CONVOLVE_OPERANDS] = {
    Declared("y").written(), Declared("x").own(kInner), Declared("w").broadcast().own(kInner)};
constexpr kl_operand_declaration kDeltaNet[KL_LLM_DELTA_OPERANDS] = {
    f32("y").written(),
    f32("q").own(kInner | kLast),
    f32("k").own(kInner | kLast),
    f32("v"),
    f32("g").own(kLast),
    f32("beta").own(kLast),
    f32("state").own(kMiddle | kLast),
    f32("new_states").updated().own(kMiddle | kLast).may_be({KL_LLM_DELTA_STATE})};

template <const auto& kOperands, auto kCheck>
kl_status check(const kl_host* host, const kl_job* whole) try {
  kCheck(Checked(*whole, kOperands));
  return KL_OK;
} catch (const Refusal& refusal) {
  host->set_error(host->self, refusal.reason.c_str());
  return KL_INVALID;
} catch (const std::bad_alloc&) {
  return KL_NO_MEMORY;
}

template <class Arguments>
using CpuKernel = void (*)(const Cpu&, const Arguments&);

template <const auto& kOperands, auto kCheck, auto kArguments,
          CpuKernel<decltype(kArguments(std::declval<Operands>()))> kRun = run>
constexpr kl_declaration declare(const char* name, uint32_t uncut_axes, uint32_t options_bytes, uint32_t flags = 0) {
  const auto run_job = [](const kl_host* host, const kl_job* job) -> kl_status {
    kRun(Cpu(*host), kArguments(Operands(JobView(*job))));
    return KL_OK;
  };
  return {name,
          kOperands,
          std::size(kOperands),
          uncut_axes,
          options_bytes,
          flags,
          check<kOperands, kCheck>,
          run_job,
          nullptr,
          nullptr,
          nullptr,
          0,
          nullptr};
}

// For an operation that takes kTerms multiply-adds for each element along one axis of an operand.
template <int kOperand, int kAxis, int kTerms>
constexpr kl_declaration summing(kl_declaration declared) {
  declared.depth = [](const kl_job* whole) {
    return kTerms * static_cast<const kl_tensor*>(whole->operands[kOperand])->shape[kAxis];
  };
  return declared;
}

constexpr kl_declaration kOperations[] = {
    declare<kMap, check_map, map_of>("map", 0, sizeof(kl_llm_map_options)),
    declare<kNorm, check_norm, norm_of>("norm", kLast, sizeof(kl_llm_norm_options)),
    declare<kSum, check_sum, sum_of>("sum", kLast, 0),
    declare<kSoftmax, check_softmax, softmax_of>("softmax", kLast, sizeof(kl_llm_softmax_options)),
    declare<kTopK, check_top_k, top_k_of>("top_k", kLast, sizeof(kl_llm_top_k_options), KL_LLM_SMALLEST_FIRST),
    declare<kGather, check_rows, rows_of, gather>("gather", kLast, sizeof(kl_llm_rows_options)),
    declare<kScatter, check_rows, rows_of, scatter>("scatter", kLast, sizeof(kl_llm_rows_options)),
    declare<kRope, check_rope, rope_of>("rope", kInner | kLast, sizeof(kl_llm_rope_options), KL_LLM_ROPE_BACKWARDS),
    summing<KL_LLM_ATTENTION_K, 2, 2>(declare<kAttention, check_attention, attention_of>(
        "attention", kMiddle | kLast, sizeof(kl_llm_attention_options))),
    summing<KL_LLM_PRODUCT_X, 3, 1>(
        declare<kProduct, check_product, product_of>("product", kOuter | kMiddle | kLast, sizeof(kl_llm_rows_options))),
    declare<kProject, check_project, project_of>("project", kInner | kLast, sizeof(kl_llm_project_options),
                                                 KL_LLM_GATED | KL_LLM_FOLLOWS_PROJECT),
    declare<kConvolve, check_convolve, convolve_of>("convolve", kInner, sizeof(kl_llm_map_options)),
    declare<kDeltaNet, check_delta_net, delta_net_of>("delta_net", kMiddle | kInner | kLast,
                                                      sizeof(kl_llm_delta_options)),
};

}  // namespace
}  // namespace kernlet::llm

const kl_addon* kl_addon_entry(uint32_t core_abi) {
  using namespace kernlet::llm;
  static constexpr kl_addon kAddon = {kOperations, std::size(kOperations), run_cases};
  return core_abi == KL_PLUGIN_ABI ? &kAddon : nullptr;
}
