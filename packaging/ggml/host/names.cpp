#include "packaging/ggml/host/names.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <span>

#include "core/base/text.hpp"
#include "core/formats/formats.hpp"
#include "packaging/ggml/host/host.hpp"

namespace kernlet::ggml {
namespace {

constexpr uint32_t kAnyParameters = (1 << kParameters) - 1;
constexpr float kQuickGeluSlope = 1.702F;

// A unary or gated operation has its kind in parameter 0, and takes its name from that.
constexpr OpInfo kUnknownOp{"", Op::kUnknown, kSources, kAnyParameters};
constexpr OpInfo kOps[] = {
    {"NONE", Op::kView, kSources, kAnyParameters},
    {"VIEW", Op::kView, 1, kAnyParameters},
    {"RESHAPE", Op::kView, 1, kAnyParameters},
    {"PERMUTE", Op::kView, 1, kAnyParameters},
    {"TRANSPOSE", Op::kView, 1, kAnyParameters},
    {"DUP", Op::kCopy, 1, 0},
    {"CONT", Op::kCopy, 1, 0},
    {"CPY", Op::kCopy, 2, 0},
    {"CONCAT", Op::kConcat, 2, 0b1},
    {"REPEAT", Op::kRepeat, 1, 0},
    {"FILL", Op::kFill, 1, 0b1},
    {"SCALE", Op::kScale, 1, 0b11},
    {"CLAMP", Op::kClamp, 1, 0b11},
    {"SQR", Op::kFunction, 1, 0, KL_LLM_SQUARE},
    {"SQRT", Op::kFunction, 1, 0, KL_LLM_SQRT},
    {"LOG", Op::kFunction, 1, 0, KL_LLM_LOG},
    {"ABS", Op::kFunction, 1, 0b1, KL_LLM_ABS},
    {"SGN", Op::kFunction, 1, 0b1, KL_LLM_SIGN},
    {"NEG", Op::kFunction, 1, 0b1, KL_LLM_AFFINE, -1},
    {"STEP", Op::kFunction, 1, 0b1, KL_LLM_STEP},
    {"EXP", Op::kFunction, 1, 0b1, KL_LLM_EXP},
    {"TANH", Op::kFunction, 1, 0b1, KL_LLM_TANH},
    {"SIGMOID", Op::kFunction, 1, 0b1, KL_LLM_SIGMOID},
    {"SOFTPLUS", Op::kFunction, 1, 0b1, KL_LLM_SOFTPLUS},
    {"RELU", Op::kFunction, 1, 0b1, KL_LLM_RELU},
    {"ELU", Op::kFunction, 1, 0b1, KL_LLM_ELU},
    {"SILU", Op::kFunction, 1, 0b1, KL_LLM_SILU},
    {"GELU", Op::kFunction, 1, 0b1, KL_LLM_GELU_TANH},
    {"GELU_ERF", Op::kFunction, 1, 0b1, KL_LLM_GELU},
    {"GELU_QUICK", Op::kFunction, 1, 0b1, KL_LLM_SILU, kQuickGeluSlope},
    {"ADD", Op::kAdd, 2, 0},
    {"SUB", Op::kSubtract, 2, 0},
    {"MUL", Op::kMultiply, 2, 0},
    {"DIV", Op::kDivide, 2, 0},
    // Parameter 1 swaps the halves of a single source, 2 is gpt-oss's alpha, and 3 a limit.
    {"REGLU", Op::kGate, 2, 0b11, KL_LLM_RELU},
    {"GEGLU", Op::kGate, 2, 0b11, KL_LLM_GELU_TANH},
    {"GEGLU_ERF", Op::kGate, 2, 0b11, KL_LLM_GELU},
    {"GEGLU_QUICK", Op::kGate, 2, 0b11, KL_LLM_SILU, kQuickGeluSlope},
    {"SWIGLU", Op::kGate, 2, 0b11, KL_LLM_SILU},
    {"SWIGLU_CLAMP", Op::kGate, 2, 0b1011, KL_LLM_SILU},
    {"SWIGLU_OAI", Op::kGate, 2, 0b1111, KL_LLM_SILU},
    {"RMS_NORM", Op::kNorm, 1, 0b1, KL_LLM_RMS_NORM},
    {"NORM", Op::kNorm, 1, 0b1, KL_LLM_LAYER_NORM},
    {"L2_NORM", Op::kNorm, 1, 0b1, KL_LLM_L2_NORM},
    {"SUM_ROWS", Op::kSumRows, 1, 0},
    {"SOFT_MAX", Op::kSoftmax, 3, 0b11},
    {"ARGSORT", Op::kArgsort, 1, 0b1},
    {"TOP_K", Op::kTopK, 1, 0},
    {"GET_ROWS", Op::kGetRows, 2, 0},
    {"SET_ROWS", Op::kSetRows, 3, 0},
    {"ADD_ID", Op::kAddId, 3, 0},
    {"ROPE", Op::kRope, 3, kAnyParameters - 1},
    {"ROPE_BACK", Op::kRope, 3, kAnyParameters - 1, KL_LLM_ROPE_BACKWARDS},
    // Parameter 3 is the precision of the sums, and 4 only a hint. Source 5, a list of the cache's rows, is declined.
    {"FLASH_ATTN_EXT", Op::kAttention, 5, 0b11111},
    // Parameter 0 is the precision of the sums, 1 only a hint, and 3 the precision that x must keep.
    {"MUL_MAT", Op::kMulMat, 2, 0b1011},
    {"MUL_MAT_ID", Op::kMulMatId, 3, 0b1001},
    {"SSM_CONV", Op::kConvolve, 2, 0},
    {"GATED_DELTA_NET", Op::kDeltaNet, 6, 0b1},
};

const OpInfo& named(const Tensor& node) {
  static const auto describe = Host::get().function<const char*(const Tensor*)>("ggml_op_desc");
  // By the address of the name, which ggml keeps in a table of its own.
  struct Entry {
    std::atomic<const char*> name;
    std::atomic<const OpInfo*> info;
  };
  static std::array<Entry, 1021> known;
  const char* name = describe(&node);
  Entry& entry = known[reinterpret_cast<uintptr_t>(name) % known.size()];
  if (const OpInfo* info = entry.info.load(); info != nullptr && entry.name.load() == name) return *info;
  const auto* found =
      std::ranges::find_if(kOps, [&](const OpInfo& each) { return std::string_view(each.name) == name; });
  if (found == std::end(kOps)) found = &kUnknownOp;
  if (const char* none = nullptr; entry.name.compare_exchange_strong(none, name)) entry.info.store(found);
  return *found;
}

TypeInfo read_type(int32_t number) {
  const Host& host = Host::get();
  const std::string name = lower_case(host.function<const char*(int32_t)>("ggml_type_name")(number));
  TypeInfo type{0, 0, host.function<int64_t(int32_t)>("ggml_blck_size")(number),
                host.function<int64_t(int32_t)>("ggml_type_size")(number)};
  const std::pair<const char*, int32_t> plain[] = {
      {"f32", KL_F32}, {"f16", KL_F16}, {"bf16", KL_BF16}, {"i32", KL_I32}, {"i64", KL_I64}};
  for (const auto& [own, dtype] : plain) type.dtype = name == own ? dtype : type.dtype;
  if (name == "f8_e4m3" && type.block_values == 1 && type.block_bytes == 1) type.format = KL_FORMAT_FP8_E4M3;
  EveryFormat::for_each([&]<class Format>(Format) {
    if constexpr (requires { Format::kFileType; }) {
      if (name == lower_case(Format::kFileType.name) && type.block_values == Format::kRules.default_block &&
          type.block_bytes == Format::kBlockBytes)
        type.format = Format::kId;
    }
  });
  return type;
}

}  // namespace

const OpInfo& info_of(const Tensor& node) {
  const OpInfo& info = named(node);
  for (int i = 0; i < kParameters; ++i) {
    if (node.parameters[i] != 0 && (info.parameters >> i & 1) == 0) return kUnknownOp;
  }
  const auto is_set = [](const Tensor* source) { return source != nullptr; };
  return std::ranges::any_of(std::span(node.src).subspan(info.sources), is_set) ? kUnknownOp : info;
}

bool TypeInfo::is_for_caches() const {
  constexpr int32_t kFormats[] = {KL_FORMAT_Q8_0, KL_FORMAT_Q4_0,   KL_FORMAT_Q4_1,    KL_FORMAT_Q5_0,
                                  KL_FORMAT_Q5_1, KL_FORMAT_IQ4_NL, KL_FORMAT_FP8_E4M3};
  return is_float() || std::ranges::count(kFormats, format) > 0;
}

const TypeInfo& type_of(const Tensor& tensor) {
  struct Entry {
    std::atomic<bool> is_read;
    TypeInfo type;
  };
  static std::array<Entry, 256> known;
  static std::mutex reading;
  Entry& entry = known.at(tensor.type);
  if (entry.is_read.load(std::memory_order_acquire)) return entry.type;
  const std::lock_guard lock(reading);
  if (!entry.is_read.load()) entry.type = read_type(tensor.type);
  entry.is_read.store(true, std::memory_order_release);
  return entry.type;
}

}  // namespace kernlet::ggml
