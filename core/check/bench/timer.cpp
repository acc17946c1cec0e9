#include "core/check/bench/timer.hpp"

#include <chrono>

#include "core/check/cuda_client.hpp"

namespace kernlet::check {
double median_of(int samples, const std::function<double()>& measure) {
  std::vector<double> times(samples);
  std::ranges::generate(times, measure);
  std::ranges::sort(times);
  return times[times.size() / 2];
}

double host_seconds(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double median_seconds(const Session& session, Replay replay, const std::function<void()>& queue) {
  queue();
  session.synchronize();
  if (!session.is_gpu()) return median_of(3, [&] { return host_seconds(queue); });

  const CudaClient cuda(session.device_id());
  const std::function<void()> work = replay == Replay::kGraph ? cuda.capture(session.stream(), queue) : queue;
  return median_of(15, [&] {
    work();  // Keeps the GPU busy while the timed run is submitted.
    return cuda.seconds(session.stream(), work);
  });
}

}  // namespace kernlet::check
