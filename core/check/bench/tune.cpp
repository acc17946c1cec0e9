#include "core/check/tune.hpp"

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/check/bench.hpp"
#include "core/check/bench/timer.hpp"
#include "core/check/compare.hpp"
#include "core/check/cuda_client.hpp"
#include "core/check/encodings.hpp"

namespace kernlet::check {
namespace {

constexpr int64_t kMostOperandBytes = 300'000'000;  // Of x and y.
constexpr int64_t kMostCallsInSample = 200;

struct Contender {
  TimedChoice choice;
  kl::Plan plan;
  std::string layer;
};

// One product's operands, and the plans that could serve it.
class Contest {
 public:
  Contest(const Session& session, std::span<const kl_quantized> weights, const ProductTypes& types, int64_t tokens)
      : session_(session),
        weights_(weights),
        shape_(extents_of(weights[0].view)),
        x_(session, types.x_dtype, {tokens, shape_.back()}),
        y_(session, types.y_dtype, {tokens, shape_.end()[-2]}) {
    constexpr int64_t kPeriodOfInput = 65'537;
    Random random(2);
    x_.fill(session, random.normals(types.x_dtype, {std::min(kPeriodOfInput, element_count(x_.tensor))}));
    options_.x_format = types.x_format;
    if (shape_.size() == 2) return;
    HostArray counts(KL_I32, {shape_[0]});
    for (int64_t row = 0; row < tokens; ++row)
      ++reinterpret_cast<int32_t*>(counts.bytes.data())[random.below(shape_[0])];
    options_.expert_rows = counts_.emplace(session, counts).tensor;
  }

  std::optional<Trial> run(bool every_kernel) {
    if (!enter(nullptr, 0)) return std::nullopt;
    constexpr int64_t kMostSplitK = 8;
    for (const std::string& kernel : session_.kernels("matmul")) {
      for (int64_t split_k = 1; split_k <= kMostSplitK && enter(kernel.c_str(), split_k);) ++split_k;
    }
    keep_likely(every_kernel);
    for (const Contender& each : contenders_) {
      uint64_t bytes = 0;
      kl::check(kl_plan_scratch(each.plan.get(), &bytes));
      scratch_bytes_ = std::max(scratch_bytes_, bytes);
    }
    scratch_ = allocate(session_, static_cast<int64_t>(scratch_bytes_));
    time_all(every_kernel);

    constexpr double kLeastGain = 1.02;
    Trial trial{.layer = contenders_[0].layer, .choices = {}};
    for (const Contender& each : contenders_) trial.choices.push_back(each.choice);
    const auto fastest = std::ranges::min_element(trial.choices, {}, &TimedChoice::seconds);
    if (kLeastGain * fastest->seconds >= trial.choices[0].seconds) return trial;
    trial.winner = fastest - trial.choices.begin();
    expect_same_result(contenders_[trial.winner]);
    return trial;
  }

 private:
  // False if that choice cannot take the product in one piece.
  bool enter(const char* kernel, int64_t split_k) {
    auto forced = sized<kl_plan_options>();
    forced.kernel = kernel;
    forced.split_k = split_k;
    kl_plan* made = nullptr;
    const kl_status status =
        kl_matmul_plan(session_.context(), &x_.tensor, weights_.data(), &y_.tensor, &options_, &forced, &made);
    if (status == KL_UNSUPPORTED && kernel != nullptr) return false;
    kl::check(status);
    kl::Plan plan(made);
    nlohmann::json steps = nlohmann::json::parse(text_from([&](char* json, uint64_t capacity, uint64_t* needed) {
      return kl_plan_describe(made, json, capacity, needed);
    }))["steps"];
    std::erase_if(steps.get_ref<nlohmann::json::array_t&>(), [](const auto& step) { return step["layer"].is_null(); });
    if (steps.size() != 1) return false;
    const TimedChoice choice{steps[0]["kernel"], steps[0]["split_k"], steps[0]["estimate"]};
    if (kernel == nullptr || choice.kernel != contenders_[0].choice.kernel || split_k != contenders_[0].choice.split_k)
      contenders_.push_back({choice, std::move(plan), steps[0]["layer"]});
    return true;
  }

  // The estimates are poorest between kernels, so the splits of one do not crowd out the others.
  void keep_likely(bool every_kernel) {
    constexpr size_t kMostContenders = 12;
    constexpr int kMostSplitsOfKernel = 3;
    const double slowest = (every_kernel ? 10 : 4) * contenders_[0].choice.estimate;
    std::ranges::stable_sort(std::span(contenders_).subspan(1), {},
                             [](const Contender& each) { return each.choice.estimate; });
    std::map<std::string, int> splits;
    std::vector<Contender> kept;
    for (Contender& each : contenders_) {
      const bool is_good_split = ++splits[each.choice.kernel] <= kMostSplitsOfKernel;
      const bool is_kept =
          every_kernel ? is_good_split || each.choice.split_k == 1 : is_good_split && kept.size() < kMostContenders;
      if (each.choice.estimate <= slowest && is_kept) kept.push_back(std::move(each));
    }
    contenders_ = std::move(kept);
  }

  // One choice serves chained calls and lone ones, so the calls take turns.
  void launch(const Contender& contender, int64_t turn) const {
    const kl_quantized& w = weights_[turn % weights_.size()];
    std::vector<void*> addresses = {x_.tensor.data};
    if (w.format == KL_FORMAT_DENSE) addresses.push_back(w.view.data);
    for (const kl_buffer& part : w.parts) {
      if (part.bytes > 0) addresses.push_back(part.data);
    }
    addresses.push_back(y_.tensor.data);
    if (counts_) addresses.push_back(counts_->tensor.data);
    kl_call call = session_.call("", turn % 2 == 0 ? 0 : KL_CALL_WEIGHTS_READY);
    call.scratch = {scratch_.get(), scratch_bytes_};
    kl::check(kl_plan_launch(contender.plan.get(), addresses.data(), std::ssize(addresses), &call));
  }

  // The contenders take turns, so that a change of the GPU's clock meets them all. Only the close ones go on.
  void time_all(bool every_kernel) {
    constexpr double kSecondsInSample = 1e-3;
    constexpr int kRoundsForAll = 2;
    constexpr int kRounds = 7;
    constexpr double kClose = 1.15;
    const CudaClient cuda(session_.device_id());
    void* stream = session_.stream();
    for (const Contender& each : contenders_) launch(each, 0);  // This loads their helper kernels.
    const double rough = std::max(cuda.seconds(stream, [&] { launch(contenders_[0], 0); }), 1e-6);
    const int64_t calls = std::clamp<int64_t>(std::llround(kSecondsInSample / rough), 2, kMostCallsInSample);
    std::vector<std::function<void()>> replays;
    replays.reserve(contenders_.size());
    for (const Contender& each : contenders_) {
      replays.push_back(cuda.capture(stream, [&] {
        for (int64_t turn = 0; turn < calls; ++turn) launch(each, turn);
      }));
    }

    std::vector<std::vector<double>> samples(contenders_.size());
    double least = INFINITY;
    for (int round = 0; round < kRounds; ++round) {
      for (size_t i = 0; i < contenders_.size(); ++i) {
        std::vector<double>& own = samples[i];
        if (round >= kRoundsForAll && i > 0 && !every_kernel && own.front() > kClose * least) continue;
        own.push_back(cuda.seconds(stream, replays[i]) / static_cast<double>(calls));
        std::ranges::sort(own);
        least = std::min(least, own.front());
        contenders_[i].choice.seconds = own[(own.size() - 1) / 2];
      }
    }
    session_.synchronize();
  }

  // Some values from each end of y.
  [[nodiscard]] std::vector<double> result_of(const Contender& contender) const {
    constexpr int64_t kCompared = 1 << 15;
    y_.fill(session_, HostArray(y_.tensor.dtype, {kCompared}));
    launch(contender, 0);
    const int64_t count = std::min(kCompared, element_count(y_.tensor));
    std::vector<double> values;
    for (const int64_t first : {int64_t{0}, element_count(y_.tensor) - count}) {
      const HostArray part = y_.download(session_, first, count);
      for (int64_t i = 0; i < count; ++i) values.push_back(part.at(i));
    }
    return values;
  }

  void expect_same_result(const Contender& winner) const {
    const double error = relative_error(result_of(winner), result_of(contenders_[0]));
    expect(error <= 2 * error_limit(KL_BF16), "the results of {} and {} differ by {:.2g}; run `kernlet selftest`",
           winner.choice.kernel, contenders_[0].choice.kernel, error);
  }

  const Session& session_;
  std::span<const kl_quantized> weights_;
  Shape shape_;
  DeviceArray x_;
  DeviceArray y_;
  std::optional<DeviceArray> counts_;
  kl_matmul_options options_ = sized<kl_matmul_options>();
  kl::Memory scratch_;
  uint64_t scratch_bytes_ = 0;
  std::vector<Contender> contenders_;
};

// A few rows of weights, whose parts are repeated to fill a layer. Plain ones are in the place of the codes.
std::array<Bytes, KL_MAX_PARTS> sample_parts(const TunedLayer& layer) {
  constexpr int64_t kRows = 32;
  Random random(1);
  const HostArray values = random.normals(layer.types[0].x_dtype, {kRows, layer.shape.back()}, 0.02F);
  if (layer.encoding.format == kDenseName) return {values.bytes};
  return sample_weights(cpu_context().get(), values, layer.encoding, random).parts;
}

}  // namespace

std::string TunedLayer::text() const {
  std::vector<std::string> lengths;
  lengths.reserve(shape.size());
  for (const int64_t length : shape) lengths.push_back(std::to_string(length));
  return formatted("{} {}", join(lengths, "x"), encoding.text());
}

LayerTuner::LayerTuner(const Session& session, const TunedLayer& layer)
    : session_(session), shape_(layer.shape), room_(bench_room(session)) {
  constexpr int64_t kLeastRotatedBytes = 32'000'000;
  const bool is_dense = layer.encoding.format == kDenseName;
  auto w = sized<kl_quantized>();
  w.view = session.on_device(host_tensor(nullptr, layer.types[0].x_dtype, shape_), nullptr);
  if (!is_dense) w = describe_quantized(w.view, layer.encoding);
  const auto bytes = static_cast<int64_t>(is_dense ? packed_bytes(w.view.dtype, shape_) : stored_bytes(w));
  const int64_t rotated = std::max(3 * session.description()["gpu"]["l2_bytes"].get<int64_t>(), kLeastRotatedBytes);
  const int64_t copies = std::min({divide_up(rotated, bytes), kMostCallsInSample, (room_ - kMostScratch) / bytes});
  if (copies <= 0) return;
  room_ -= copies * bytes;

  weights_.assign(copies, w);
  const std::array<Bytes, KL_MAX_PARTS> parts = sample_parts(layer);
  for (int role = 0; role < KL_MAX_PARTS; ++role) {
    if (parts[role].empty()) continue;
    HostArray period(KL_U8, {std::ssize(parts[role])});
    period.bytes = parts[role];
    for (kl_quantized& copy : weights_) {
      DeviceArray part(session, KL_U8, {is_dense ? bytes : static_cast<int64_t>(w.parts[role].bytes)});
      part.fill(session, period);
      (is_dense ? copy.view.data : copy.parts[role].data) = part.tensor.data;
      memory_.push_back(std::move(part.memory));
    }
  }
}

std::optional<Trial> LayerTuner::run(const ProductTypes& types, int64_t tokens, bool every_kernel) const {
  const int64_t bytes =
      tokens * (shape_.back() * element_bytes(types.x_dtype) + shape_.end()[-2] * element_bytes(types.y_dtype));
  if (bytes > std::min(room_ - kMostScratch, kMostOperandBytes)) return std::nullopt;
  return Contest(session_, weights_, types, tokens).run(every_kernel);
}

}  // namespace kernlet::check
