// Point i is k[i] times the generator for a small k[i], so a sum can be checked by one of eight terms on the CPU.
#include "core/check/bench.hpp"
#include "core/check/bench/timer.hpp"
#include "core/check/random.hpp"

namespace kernlet::check {
namespace {

constexpr int kScalarWords = KL_MSM_SCALAR_BYTES / 4;

uint32_t* words_of(HostArray& scalars, int64_t index) {
  return reinterpret_cast<uint32_t*>(scalars.bytes.data()) + index * kScalarWords;
}

void run_msm(kl_context* context, const char* operation, const std::vector<kl_tensor>& operands,
             const kl_msm_options& options, const kl_call* call = nullptr) {
  kl::check(kl_run(context, operation, std::ssize(operands), operands.data(), &options, call));
}

// Word j of the scalars weighs 2^(32 j) times the generator.
HostArray expected_sum(const kl_msm_options& options, HostArray& scalars, HostArray& factors) {
  const int64_t terms = factors.shape[0];
  HostArray powers(KL_U8, {kScalarWords, KL_MSM_SCALAR_BYTES});
  HostArray weights = powers;
  for (int word = 0; word < kScalarWords; ++word) {
    __uint128_t weight = 0;
    const uint32_t* last_row = words_of(scalars, (scalars.shape[0] - 1) * terms);
    for (int64_t i = 0; i < terms; ++i)
      weight += __uint128_t{last_row[i * kScalarWords + word]} * *words_of(factors, i);
    std::memcpy(words_of(weights, word), &weight, sizeof(weight));
    words_of(powers, word)[word] = 1;
  }
  const kl::Context cpu = cpu_context();
  const HostArray points(KL_U8, {kScalarWords, 2 * kl_msm_coordinate_bytes(&options)});
  HostArray sum(KL_U8, {points.shape[1]});
  run_msm(cpu.get(), KL_MSM_GENERATE, {powers.tensor(), points.tensor()}, options);
  run_msm(cpu.get(), KL_MSM_SUM, {weights.tensor(), points.tensor(), sum.tensor()}, options);
  return sum;
}

}  // namespace

MsmTiming bench_msm(const Session& session, const kl_msm_options& options, int64_t rows, int64_t terms) {
  const int64_t point_bytes = 2 * kl_msm_coordinate_bytes(&options);
  // Scalars are uniform below the power of two that is next above the group's order.
  const uint32_t top_mask = ~0U >> (options.curve == KL_MSM_BLS12_381 ? 1 : options.curve == KL_MSM_BN254 ? 2 : 3);
  Random random(1);
  HostArray factors(KL_U8, {terms, KL_MSM_SCALAR_BYTES});
  HostArray scalars(KL_U8, {rows, terms, KL_MSM_SCALAR_BYTES});
  for (int64_t i = 0; i < terms; ++i) *words_of(factors, i) = static_cast<uint32_t>(random.next());
  for (int64_t i = 0; i < rows * terms; ++i) {
    std::generate_n(words_of(scalars, i), kScalarWords, [&] { return static_cast<uint32_t>(random.next()); });
    words_of(scalars, i)[kScalarWords - 1] &= top_mask;
  }

  const HostArray points(KL_U8, {terms, point_bytes});
  HostArray sums(KL_U8, {rows, point_bytes});
  const kl_call call = session.call();
  run_msm(session.context(), KL_MSM_GENERATE, {factors.tensor(), points.tensor()}, options, &call);
  const auto seconds_with = [&](const std::vector<kl_tensor>& operands) {
    return median_seconds(session, Replay::kEager,
                          [&] { run_msm(session.context(), KL_MSM_SUM, operands, options, &call); });
  };
  MsmTiming timing{0, session.is_gpu() && std::ssize(scalars.bytes) + std::ssize(points.bytes) > bench_room(session)};
  if (timing.is_from_host || !session.is_gpu()) {
    timing.seconds = seconds_with({scalars.tensor(), points.tensor(), sums.tensor()});
  } else {
    const DeviceArray own[] = {{session, scalars}, {session, points}, {session, sums}};
    timing.seconds = seconds_with({own[0].tensor, own[1].tensor, own[2].tensor});
    session.copy(own[2].tensor, sums.tensor());
  }
  if (!std::ranges::equal(std::span(sums.bytes).last(point_bytes), expected_sum(options, scalars, factors).bytes))
    fail(KL_INTERNAL, "a sum of {} terms is wrong; run kernlet selftest msm, and report it", terms);
  return timing;
}

}  // namespace kernlet::check
