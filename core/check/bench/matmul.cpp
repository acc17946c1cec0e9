#include "core/check/bench.hpp"
#include "core/check/bench/timer.hpp"
#include "core/check/compare.hpp"
#include "core/check/encodings.hpp"

namespace kernlet::check {
namespace {

constexpr int64_t kMostCopies = 512;
constexpr int64_t kRoundingBytes = 4 << 20;  // What the driver may add to a layer's allocations.
constexpr int64_t kCallsInGraph = 100;
constexpr int64_t kCheckedRows = 64;

// Copies of one layer at different addresses. The dense weights stay on the host, so that a small card has room.
std::vector<DeviceQuantized> make_layers(const Session& session, const MatmulProblem& problem, int64_t copies,
                                         HostArray& last_rows) {
  HostArray dense(problem.dtype, {problem.rows, problem.columns});
  repeat_into(dense.bytes, Random(1).normals(problem.dtype, {std::min(kPeriod, dense.count())}, 0.02F).bytes);
  const kl::Context reference = cpu_context();
  Random random(3);
  const HostQuantized weights = sample_weights(reference.get(), dense, problem.encoding, random);
  std::vector<DeviceQuantized> layers;
  while (std::ssize(layers) < copies)
    layers.emplace_back(session, dense.tensor(), problem.encoding).upload(session, weights);
  const HostArray decoded = dequantize_on_host(reference.get(), weights.view(), KL_F32);
  std::ranges::copy(std::span(decoded.bytes).last(last_rows.bytes.size()), last_rows.bytes.begin());
  return layers;
}

// The last tokens' outputs for the last rows of weights.
HostArray last_outputs(const Session& session, const DeviceArray& y, int64_t tokens, int64_t rows) {
  HostArray outputs(y.tensor.dtype, {tokens, rows});
  const int64_t first = element_count(y.tensor) - (tokens - 1) * y.tensor.shape[1] - rows;
  kl_tensor corner = session.on_device(outputs.tensor(), y.part(first, 0).data);
  corner.strided = 1;
  corner.strides[0] = y.tensor.shape[1];
  corner.strides[1] = 1;
  session.copy(corner, outputs.tensor());
  return outputs;
}

}  // namespace

std::vector<MatmulTiming> bench_matmul(const Session& session, const MatmulProblem& problem) {
  const auto layer_bytes = static_cast<int64_t>(stored_bytes(
      describe_quantized(host_tensor(nullptr, problem.dtype, {problem.rows, problem.columns}), problem.encoding)));
  // As much as any kernel takes, so that none allocates while it is timed.
  const int64_t scratch_bytes = session.is_gpu() ? std::min(kMostScratch, 4 * problem.rows * problem.columns + 256) : 0;
  const int64_t dense_bytes = scratch_bytes + std::ranges::max(problem.tokens) * (problem.rows + problem.columns) *
                                                  element_bytes(problem.dtype);
  const int64_t wanted = std::min(divide_up(kRotatedBytes, layer_bytes), kMostCopies);
  const int64_t copies = std::min(wanted, (bench_room(session) - dense_bytes) / (layer_bytes + kRoundingBytes));
  if (copies <= 0) return {};

  HostArray last_rows(KL_F32, {std::min(kCheckedRows, problem.rows), problem.columns});
  const std::vector<DeviceQuantized> layers = make_layers(session, problem, copies, last_rows);
  const kl::Memory scratch = allocate(session, scratch_bytes);
  std::vector<std::string> kernels = problem.every_kernel ? session.kernels("matmul") : std::vector<std::string>{};
  kernels.insert(kernels.begin(), "");

  std::vector<MatmulTiming> timings;
  for (const int64_t tokens : problem.tokens) {
    const int64_t calls = session.is_gpu() && tokens <= 64 ? round_up(kCallsInGraph, copies) : copies;
    const HostArray input = Random(2).normals(problem.dtype, {tokens, problem.columns});
    HostArray last_tokens(problem.dtype, {std::min(kCheckedRows, tokens), problem.columns});
    std::ranges::copy(std::span(input.bytes).last(last_tokens.bytes.size()), last_tokens.bytes.begin());
    const ExactProduct exact(last_tokens, last_rows, nullptr);
    const DeviceArray x(session, input);
    for (const std::string& kernel : kernels) {
      MatmulTiming timing{.tokens = tokens,
                          .kernel = kernel,
                          .weight_bytes = stored_bytes(layers[0].view),
                          .rotated_in_full = copies == wanted};
      const auto seconds_per_call = [&](uint32_t flags) {
        const DeviceArray y(session, HostArray(problem.dtype, {tokens, problem.rows}));
        kl_call call = session.call(kernel, flags);
        call.scratch = {scratch.get(), static_cast<uint64_t>(scratch_bytes)};
        const double seconds = median_seconds(session, Replay::kGraph, [&] {
          for (int64_t i = 0; i < calls; ++i) {
            kl::check(kl_matmul(session.context(), &x.tensor, &layers[i % copies].view, &y.tensor, nullptr, &call));
          }
        });
        const HostArray outputs = last_outputs(session, y, last_tokens.shape[0], last_rows.shape[0]);
        exact.expect_close(outputs);
        timing.error = exact.relative_error(outputs);
        return seconds / static_cast<double>(calls);
      };
      try {
        timing.alone_seconds = seconds_per_call(0);
        timing.chained_seconds = session.is_gpu() ? seconds_per_call(KL_CALL_WEIGHTS_READY) : timing.alone_seconds;
        timings.push_back(timing);
      } catch (const Error& error) {
        if (error.status() != KL_UNSUPPORTED || kernel.empty()) throw;
      }
    }
  }
  return timings;
}

}  // namespace kernlet::check
