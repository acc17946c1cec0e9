#include "core/cli/fitting.hpp"

#include <cmath>
#include <numeric>

#include "core/cli/layers.hpp"
#include "core/cli/roles.hpp"

namespace kernlet::cli {
namespace {

// The divergence that a relative squared error of 1 would cause, by Role. These are medians of what calibration
// measures in SmolLM2-135M. A layer's figure is shared among all layers.
constexpr double kSensitivities[] = {1.1, 10.5, 1.4, 1.6, 3.4, 0.9, 2.4, 3.1, 3.2, 2};
// The MLPs of the first and the last layer matter at least so many times more.
constexpr double kFirstMlp = 2.5;
constexpr double kLastMlp = 5;

std::vector<float> usual_sensitivity(const Source& source, const std::vector<float>* importance, int64_t layers) {
  Role role = role_of(source.entry.name);
  if (role == Role::kEmbedding && !source.input.entries.contains("output.weight")) role = Role::kHead;
  const bool is_outer = role == Role::kEmbedding || role == Role::kHead;
  double whole = kSensitivities[static_cast<int>(role)] / static_cast<double>(is_outer ? 1 : layers);
  if (role == Role::kGate || role == Role::kUp || role == Role::kDown) {
    const int64_t layer = layer_number_of(source.entry.name);
    whole *= layer == layers - 1 ? kLastMlp : (layer == 0 ? kFirstMlp : 1);
  }
  const int64_t columns = source.columns();
  const std::vector<float> seen =
      importance != nullptr ? *importance : std::vector<float>(source.matrices() * columns, 1);
  std::vector<float> own = tempered(seen, columns);
  const double factor = whole * static_cast<double>(columns) / std::accumulate(own.begin(), own.end(), 0.0);
  // The usual figure is for the tempered columns. One with massive activations costs its full importance beyond that.
  for (int64_t first = 0; first < std::ssize(own); first += columns) {
    const double largest = std::max(std::ranges::max(std::span(seen).subspan(first, columns)), 1e-37F);
    for (int64_t i = first; i < first + columns; ++i)
      own[i] = static_cast<float>(std::max<double>(own[i], seen[i] / largest) * factor);
  }
  return own;
}

// Evenly spaced rows, as [rows, 1, columns], each with its matrix's sensitivity.
struct Sample {
  HostArray values;
  std::vector<float> sensitivity;
};

Sample sample_of(const kl_tensor& values, const Source& source, const std::vector<float>& sensitivity, int64_t wanted) {
  const int64_t columns = source.columns();
  const int64_t rows = element_count(values) / columns;
  const int64_t count = std::min(rows, divide_up(wanted, columns));
  Sample sample{HostArray(KL_F32, {count, 1, columns}), {}};
  for (int64_t i = 0; i < count; ++i) {
    const int64_t row = (2 * i + 1) * rows / (2 * count);
    for (int64_t column = 0; column < columns; ++column) {
      const float value = load_float(values.data, values.dtype, row * columns + column);
      // Encoding the whole tensor reports such a value, at its own place.
      sample.values.set(i * columns + column, std::abs(value) <= 65504 ? value : 0);
    }
    const auto first = sensitivity.begin() + row / (rows / source.matrices()) * columns;
    sample.sensitivity.insert(sample.sensitivity.end(), first, first + columns);
  }
  return sample;
}

double loss_of(kl_context* context, const Sample& sample, const Encoding& encoding, bool is_weighted) {
  const int64_t columns = sample.values.shape.back();
  const std::vector<float> importance = is_weighted ? tempered(sample.sensitivity, columns) : std::vector<float>();
  const HostQuantized q = search_on_host(context, sample.values.tensor(), encoding, importance);
  const HostArray decoded = dequantize_on_host(context, q.view(), KL_F32);
  double misses = 0;
  double squares = 0;
  for (int64_t i = 0, count = decoded.count(); i < count; ++i) {
    const double value = sample.values.at(i);
    misses += sample.sensitivity[i] * (decoded.at(i) - value) * (decoded.at(i) - value);
    squares += value * value;
  }
  return squares > 0 ? misses / squares : 0;
}

// transformers joins a layer's experts, and in GGUF the stacks of their gate and up matrices.
std::string group_of(const std::string& name, Container container) {
  if (container == Container::kGguf)
    return matches("*.ffn_gate_exps.*", name) || matches("*.ffn_up_exps.*", name) ? layer_of(name) : name;
  return experts_of(name).empty() ? name : experts_of(name);
}

}  // namespace

std::vector<Encoding> encodings_to_fit(Container container) {
  if (container == Container::kGguf) {
    return {{"q2_k"}, {"iq3_xxs"}, {"iq3_s"}, {"q3_k"}, {"iq4_xs"}, {"q4_k"}, {"iq4_nl"},
            {"q4_0"}, {"q4_1"},    {"q5_k"},  {"q5_0"}, {"q5_1"},   {"q6_k"}, {"q8_0"}};
  }
  std::vector<Encoding> all;
  for (const char* format : {"int2_grouped", "int3_grouped", "int4_grouped"}) {
    for (const int32_t block : {128, 64, 32})
      all.push_back({.format = format, .block_size = block, .zero_points = true});
  }
  all.push_back({"int8_grouped"});
  return all;
}

Fitting::Fitting(const Options& options, const std::vector<Source>& sources, Container container) {
  const files::Checkpoint& input = sources[0].input;
  const int64_t alignment = container == Container::kGguf ? files::gguf_alignment(input.file) : 1;
  const auto padded = [&](uint64_t bytes) { return round_up(static_cast<int64_t>(bytes), alignment); };
  int64_t values = 0;
  int64_t least = 0;
  for (const auto& [name, entry] : input.entries) {
    values += element_count(entry.shape);
    least += padded(input.stored_bytes(entry));
  }
  for (const Source& source : sources) {
    choices_[group_of(source.entry.name, container)].sources.push_back(source);
    least -= padded(input.stored_bytes(source.entry));
  }
  for (auto& [name, choice] : choices_) {
    for (const Encoding& encoding : encodings_to_fit(container)) {
      const int64_t multiple = format_named(encoding.format).column_multiple;
      if (std::ranges::any_of(choice.sources, [&](const Source& each) { return each.columns() % multiple != 0; }))
        continue;
      Candidate& candidate = choice.candidates.emplace_back(Candidate{encoding});
      for (const Source& source : choice.sources) candidate.bytes += padded(stored_bytes(source.layout(encoding)));
    }
    least += std::ranges::min(choice.candidates, {}, &Candidate::bytes).bytes;
  }
  const int64_t beside = most_bytes_beside_tensors(input, container);
  room_ = (options.size > 0 ? options.size - beside
                            : static_cast<int64_t>(options.bits * static_cast<double>(values) / 8)) -
          least;
  if (room_ < 0) {
    fail(KL_INVALID,
         "{}: no choice of formats is that small; the least is {} ({} bytes), or {:.2f} bits for each weight",
         options.output, size_text(least + beside), least + beside,
         std::ceil(800 * static_cast<double>(least) / static_cast<double>(values)) / 100);
  }
}

void Fitting::measure(kl_context* context, const Importance& importance, const Importance& sensitivity) {
  constexpr int64_t kSampledValues = 32768;
  int64_t layers = 1;
  for (const auto& [name, choice] : choices_)
    layers = std::max(layers, layer_number_of(choice.sources[0].entry.name) + 1);
  ProgressBar progress(choices_.size());
  for (auto& [name, choice] : choices_) {
    for (const Source& source : choice.sources) {
      const auto measured = sensitivity.find(source.entry.name);
      const auto weighed = importance.find(source.entry.name);
      const bool is_measured = measured != sensitivity.end();
      const std::vector<float> own =
          is_measured ? measured->second
                      : usual_sensitivity(source, weighed != importance.end() ? &weighed->second : nullptr, layers);
      // Experts that are stored apart share the figure of three matrices.
      const double share = is_measured ? 1 : std::min(3 / static_cast<double>(choice.sources.size()), 1.0);
      source.read([&](const kl_tensor& values) {
        const Sample sample =
            sample_of(values, source, own, divide_up<int64_t>(kSampledValues, std::ssize(choice.sources)));
        for (Candidate& each : choice.candidates)
          each.loss += share * static_cast<double>(source.matrices()) *
                       loss_of(context, sample, each.encoding, is_measured || weighed != importance.end());
      });
    }
    progress.advance(1);
  }
}

// From the smallest encodings on, it always takes the step that still fits and saves the most loss for each byte.
std::map<std::string, Encoding> Fitting::choose() {
  for (auto& [name, choice] : choices_)
    std::ranges::stable_sort(choice.candidates, {},
                             [](const Candidate& each) { return std::pair(each.bytes, each.loss); });
  while (take_best_step()) continue;
  std::map<std::string, Encoding> chosen;
  for (const auto& [name, choice] : choices_) {
    for (const Source& source : choice.sources) chosen[source.entry.name] = choice.candidates[choice.chosen].encoding;
  }
  return chosen;
}

bool Fitting::take_best_step() {
  struct {
    double gain = 0;
    Choice* choice = nullptr;
    size_t index = 0;
    int64_t bytes = 0;
  } best;
  for (auto& [name, choice] : choices_) {
    const Candidate& now = choice.candidates[choice.chosen];
    for (size_t index = choice.chosen + 1; index < choice.candidates.size(); ++index) {
      const int64_t more = choice.candidates[index].bytes - now.bytes;
      const double gain = (now.loss - choice.candidates[index].loss) / static_cast<double>(std::max<int64_t>(more, 1));
      if (more <= room_ && gain > best.gain) best = {gain, &choice, index, more};
    }
  }
  if (best.choice == nullptr) return false;
  best.choice->chosen = best.index;
  room_ -= best.bytes;
  return true;
}

}  // namespace kernlet::cli
