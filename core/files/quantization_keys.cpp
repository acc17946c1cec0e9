// Every key that the known quantizers write in their configs. Any other may change the arithmetic, and is refused.
#include "core/base/text.hpp"
#include "core/files/json_input.hpp"
#include "core/files/quantization_config.hpp"

namespace kernlet::files {
namespace {

// The lists are of words with spaces between them. Tools copy each other's keys, so a key is known under any method.

// These take any value. They record how the codes were found, choose kernels, quantize only activations or the KV
// cache, repeat what the tensors' types and shapes say, or are read by read_quantization.
constexpr std::string_view kAnyValue =
    // Most tools.
    "bits format version sym zero_point modules_to_not_convert modules_to_convert ignored_layers ignore exclude "
    "exclude_modules producer provider transformers_version _name_or_path "
    // AutoGPTQ, Optimum and transformers' GPTQConfig.
    "checkpoint_format is_marlin_format desc_act static_groups damp_percent true_sequential model_name_or_path "
    "model_file_base_name dataset tokenizer model_seqlen batch_size pad_token_id block_name_to_quantize "
    "module_name_preceding_first_block modules_in_block_to_quantize cache_block_outputs max_input_length "
    "use_cuda_fp16 use_exllama disable_exllama disable_exllamav2 exllama_config backend "
    // GPTQModel. It undoes its group-aware reordering before it packs.
    "meta lm_head pack_dtype pack_impl damp_auto_increment act_group_aware hyb_act mse gptaq foem v2 v2_alpha "
    "v2_memory_device fallback failsafe hessian "
    // AutoAWQ and transformers' AwqConfig.
    "w_bit wbits do_fuse fuse_max_seq_len modules_to_fuse "
    // AutoRound, which also writes GPTQ, AWQ and FP8.
    "autoround_version packing_format iters lr minmax_lr amp nsamples n_samples seqlen train_bs "
    "gradient_accumulate_steps enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input use_quant_input "
    "enable_alg_ext low_gpu_mem_usage quant_block_list to_quant_block_names supported_types super_bits "
    "super_group_size act_bits act_data_type act_group_size act_sym act_dynamic static_kv_dtype "
    "static_kv_granularity static_attention_dtype static_attention_granularity "
    // FP8 and MXFP4, as transformers, vLLM, FBGEMM, DeepSeek and Qwen describe them.
    "activation_scheme activation_scale_ub fmt dequantize expert_dtype store_dtype weight_per_tensor act_per_tensor "
    "kv_cache_scheme kv_cache_method kv_cache_dtype packed_modules_mapping "
    // compressed-tensors.
    "targets input_activations output_activations attention_input_activations quantization_status "
    "global_compression_ratio num_bits type dynamic strategy observer observer_kwargs scale_dtype zp_dtype "
    // ModelOpt.
    "quant_algo kv_cache_quant_algo kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported "
    // Quark.
    "input_tensors output_tensors target_device quant_mode softmax_quant_spec kv_cache_quant_config "
    "kv_cache_post_rope kv_cache_group min_kv_scale weight_merge_groups dtype is_dynamic qscheme observer_cls "
    "round_method scale_type scale_format scale_calculation_mode mx_element_dtype zero_point_type "
    "enable_buffer_reuse max_input_numel "
    // ComfyUI.
    "full_precision_matrix_mult orig_dtype orig_shape "
    // bitsandbytes and kernlet, whose tensors describe themselves.
    "load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_quant_type bnb_4bit_use_double_quant "
    "bnb_4bit_compute_dtype bnb_4bit_quant_storage llm_int8_threshold llm_int8_skip_modules "
    "llm_int8_has_fp16_weight llm_int8_enable_fp32_cpu_offload block_size block_rows nested zero_points skip "
    "compute_dtype x_format outlier_threshold search";

constexpr std::string_view kMethods =
    "gptq awq auto-round intel/auto-round bitsandbytes kernlet fp8 mxfp8 fbgemm_fp8 w4afp8 mxfp4 compressed-tensors "
    "compressed_tensors modelopt modelopt_fp8 quark";

// These take only the values listed.
constexpr std::pair<std::string_view, std::string_view> kChoices[] = {{"quant_method", kMethods},
                                                                      {"method", kMethods},
                                                                      {"weight_scale_semantics", "inverse"},
                                                                      {"weight_scale_method", "tensor row block"},
                                                                      {"scale_fmt", "float float32 ue8m0"},
                                                                      {"pack_method", "reorder"},
                                                                      {"weight_format", "real_quantized"}};

// These hold more settings, directly or for each of some layers.
constexpr std::string_view kSettings = "weights weight global_quant_config export quantization";
constexpr std::string_view kSettingsByName =
    "dynamic config_groups extra_config regex_config quantized_layers layer_quant_config layer_type_quant_config";

// Quark's algorithms that leave nothing to do at run time.
constexpr std::string_view kFoldedAlgorithms = "smooth autosmoothquant awq gptq gptaq qronos autoround";

bool is_among(std::string_view words, std::string_view word) {
  return word.find(' ') == std::string_view::npos &&
         formatted(" {} ", words).find(formatted(" {} ", word)) != std::string::npos;
}

// As a tool writes a feature that is not in use.
bool is_off(const nlohmann::json& value) { return value.empty() || value == false || value == ""; }

// A transform of compressed-tensors is either folded into a weight or applied to activations.
bool runs_with_the_model(const nlohmann::json& transforms) {
  if (transforms.contains("location")) return !string_in(transforms, "location").starts_with("weight_");
  return transforms.is_structured() && std::ranges::any_of(transforms, runs_with_the_model);
}

class KeyReader {
 public:
  explicit KeyReader(QuantizationConfig& config) : config_(config) {}

  // `path` is empty, or ends in a dot.
  void read(const nlohmann::json& settings, const std::string& path) {
    for (const auto& [key, value] : settings.items()) {
      if (!config_.problem.empty()) return;
      if (const std::string fault = read_key(settings, key, value, path + key + "."); !fault.empty()) {
        config_.problem = formatted("\"{}{}\" is {}, {}", path, key, value.dump(-1, ' ', true).substr(0, 60), fault);
      }
    }
  }

  // Of the integer weights, if they all agree.
  [[nodiscard]] std::optional<bool> symmetry() const {
    return symmetries_.size() == 1 ? std::optional(*symmetries_.begin()) : std::nullopt;
  }

 private:
  // Empty if the tensors can be decoded as the key says.
  std::string read_key(const nlohmann::json& settings, const std::string& key, const nlohmann::json& value,
                       const std::string& path) {
    const bool is_of_integers = string_in(settings, "type") == "int";
    if (key == "symmetric") {
      if (is_of_integers) symmetries_.insert(value != false);
      return value == false && !is_of_integers ? "and weights with zero points of this kind are not read" : "";
    }
    if (key == "num_bits" && is_of_integers) {
      if (!value.is_number_integer() || value < 1 || value > 8) return "and integers are read with 1 to 8 bits";
      config_.integer_bits.insert(value.get<int64_t>());
    }
    if (is_off(value)) return "";
    if (value.is_object() && is_among(kSettings, key)) {
      read(value, path);
      return "";
    }
    if (value.is_object() && is_among(kSettingsByName, key)) {
      for (const auto& [name, each] : value.items()) {
        if (each.is_object()) read(each, path + name + ".");
      }
      return "";
    }
    if (is_among(kAnyValue, key)) return "";
    for (const auto& [name, choices] : kChoices) {
      if (key != name) continue;
      if (is_among(choices, lower_case(string_in(settings, key.c_str())))) return "";
      return formatted("which kernlet does not read; expected one of: {}", choices);
    }
    if (key == "group_size" || key == "q_group_size") return read_group_size(settings, key, value);
    if (key == "weight_block_size" || key == "block_structure") return read_block(settings, key, config_.blocks);
    if (key == "sub_block_structure") return read_block(settings, key, config_.sub_blocks);
    if (key == "actorder") {  // Its other values keep the columns in order.
      config_.activation_order = config_.activation_order || value == true || value == "group" || value == "dynamic";
      return "";
    }
    return judge_arithmetic(settings, key, value);
  }

  std::string read_group_size(const nlohmann::json& settings, const std::string& key, const nlohmann::json& value) {
    if (value.is_array()) return read_block(settings, key, config_.blocks);  // AutoRound's FP8.
    if (!value.is_number_integer()) return "which is not a whole number";
    const auto size = value.get<int64_t>();
    if (size <= 0 || size > INT32_MAX) return "";  // A whole row.
    config_.group_sizes.insert(size);
    if (string_in(settings, "type") == "float") config_.blocks.insert({1, size});
    return "";
  }

  static std::string read_block(const nlohmann::json& settings, const std::string& key, std::set<Shape>& blocks) {
    Shape block = sizes_in(settings, key.c_str()).value_or(Shape{});
    // Early releases of compressed-tensors write "128x128".
    for (const std::string& extent : split(string_in(settings, key.c_str()), 'x'))
      block.push_back(parse_number<int32_t>(extent).value_or(0));
    if (block.size() != 2 || block[0] <= 0 || block[1] <= 0) return "which is not a block's rows and columns";
    blocks.insert(block);
    return "";
  }

  static std::string judge_arithmetic(const nlohmann::json& settings, const std::string& key,
                                      const nlohmann::json& value) {
    constexpr const char* kRotated = "so the model transforms its activations as it runs, which kernlet does not do";
    if (key == "rotation" || key == "rotation_config" || key == "rotation_configs") return kRotated;
    if (key == "data_type") {  // AutoRound stores others, such as mx_int, under the keys of MXFP4.
      const auto starts_name = [name = string_in(settings, "data_type")](const char* word) {
        return name.starts_with(word);
      };
      const bool is_read =
          std::ranges::any_of(std::array{"int", "fp", "float", "bf", "block_fp", "mx_fp", "nv_fp"}, starts_name);
      return is_read ? "" : "which is a type that kernlet does not read";
    }
    if (key == "transform_config")
      return !value.contains("config_groups") || runs_with_the_model(value) ? kRotated : "";
    if (key == "algo_config") {
      const auto is_folded = [](const auto& each) { return is_among(kFoldedAlgorithms, string_in(each, "name")); };
      return is_folded(value) || std::ranges::all_of(value, is_folded) ? "" : kRotated;
    }
    if (key == "sparsity_config") return string_in(value, "format") == "dense" ? "" : "and sparse layouts are not read";
    if (key == "ch_axis") {
      return value != 0 && string_in(settings, "qscheme") == "per_channel" ? "and scales by columns are not read" : "";
    }
    return "which kernlet does not know, and which may change what the weights mean";
  }

  QuantizationConfig& config_;
  std::set<bool> symmetries_;
};

}  // namespace

void read_every_key(const nlohmann::json& object, QuantizationConfig& config) {
  KeyReader reader(config);
  reader.read(object, "");
  if (!config.symmetric) config.symmetric = reader.symmetry();
}

}  // namespace kernlet::files
