// The host's time for a planned matmul, beside that of the driver launching the very same kernel.
#include "core/check/bench/timer.hpp"
#include "core/check/cuda_client.hpp"
#include "core/check/selftest/planned.hpp"
#include "core/driver/library.hpp"
#include "tests/gpu/stress.hpp"

namespace kernlet::check {
namespace {

using cuda::Handle;

constexpr int kRounds = 101;
constexpr int kCallsInRound = 100;  // Few enough that the driver's queue never fills.

// The one kernel that some work launches, read back from a graph of it, which owns the arguments.
class CapturedKernel {
 public:
  CapturedKernel(void* stream, const std::function<void()>& queue) {
    succeed(cuda_.cuStreamBeginCapture(stream, cuda::kRelaxedCapture));
    queue();
    succeed(cuda_.cuStreamEndCapture(stream, &graph_));
    Handle nodes[2] = {};
    size_t count = std::size(nodes);
    succeed(call("cuGraphGetNodes", graph_, +nodes, &count));
    if (count != 1) fail(KL_INTERNAL, "the work is not one kernel");
    succeed(call("cuGraphKernelNodeGetParams", nodes[0], &node_));
    cluster_.id = cuda::launch_attribute::kClusterDimension;
    succeed(call("cuGraphKernelNodeGetAttribute", nodes[0], cluster_.id, &cluster_.value));
    std::copy_n(node_.grid, 3, config_.grid);
    std::copy_n(node_.block, 3, config_.block);
    config_.shared_bytes = node_.shared_bytes;
    config_.stream = stream;
    config_.attributes = &cluster_;
    config_.attribute_count = cluster_.value[0] > 1 ? 1 : 0;
  }
  CapturedKernel(const CapturedKernel&) = delete;
  CapturedKernel& operator=(const CapturedKernel&) = delete;
  ~CapturedKernel() { cuda_.cuGraphDestroy(graph_); }

  void launch() const { succeed(cuda_.cuLaunchKernelEx(&config_, node_.function, node_.arguments, nullptr)); }

 private:
  // CUDA_KERNEL_NODE_PARAMS.
  struct Node {
    Handle function;
    unsigned grid[3];
    unsigned block[3];
    unsigned shared_bytes;
    void** arguments;
    void** extra;
    Handle kernel;
    Handle context;
  };

  // For the functions that only this trial needs.
  template <class... Args>
  cuda::Result call(const char* name, Args... arguments) const {
    return cuda::Function<cuda::Result(Args...)>{name, library_.symbol(name, cuda::kSymbolVersion)}(arguments...);
  }

  void succeed(cuda::Result result) const {
    if (result != cuda::kSuccess) fail(KL_DEVICE_ERROR, "the driver failed with {}", cuda_.describe(result));
  }

  cuda::Library library_ = cuda::Library::open();
  cuda::Functions cuda_ = library_.functions();
  Handle graph_ = nullptr;
  Node node_{};
  cuda::LaunchAttribute cluster_{};
  cuda::LaunchConfig config_{};
};

void time_layer(const Session& session, const char* format, int64_t tokens) {
  constexpr int64_t kWidth = 4096;
  const HostArray zeros(KL_BF16, {tokens, kWidth});
  const std::array<DeviceArray, 2> states = {DeviceArray(session, zeros), DeviceArray(session, zeros)};
  const DeviceArray dense(session, KL_BF16, {kWidth, kWidth});
  const DeviceQuantized w(session, dense.tensor, {format});
  kl_plan* made = nullptr;
  kl::check(kl_matmul_plan(session.context(), &states[0].tensor, &w.view, &states[1].tensor, nullptr, nullptr, &made));
  const kl::Plan plan(made);
  std::array<Addresses, 2> addresses;  // x and y change places at every launch.
  for (size_t side = 0; side < 2; ++side) {
    addresses[side].add(&states[side].tensor);
    addresses[side].add(&w.view);
    addresses[side].add(&states[1 - side].tensor);
  }
  const kl_call call = session.call();
  const auto from_plan = [&](int side) {
    kl::check(kl_plan_launch(plan.get(), addresses[side].all.data(), std::ssize(addresses[side].all), &call));
  };
  from_plan(0);
  const CapturedKernel kernel(session.stream(), [&] { from_plan(0); });
  const std::function<void(int)> ways[] = {[&](int) { kernel.launch(); }, from_plan,
                                           [&](int side) {
                                             kl::check(kl_matmul(session.context(), &states[side].tensor, &w.view,
                                                                 &states[1 - side].tensor, nullptr, &call));
                                           }};

  std::array<std::vector<double>, std::size(ways)> times;
  for (int round = 0; round < kRounds; ++round) {
    for (size_t turn = 0; turn < times.size(); ++turn) {
      const size_t way = (turn + round) % times.size();  // Each way starts a round as often as the others.
      session.synchronize();
      times[way].push_back(1e6 / kCallsInRound * host_seconds([&] {
                             for (int i = 0; i < kCallsInRound; ++i) ways[way](i % 2);
                           }));
    }
  }
  session.synchronize();
  // The host's speed drifts, so each round is compared with the driver's in the same round.
  const auto median_beyond_driver = [&](size_t way) {
    std::vector<double> own = times[way];
    if (way > 0) std::ranges::transform(own, times[0], own.begin(), std::minus());
    std::ranges::sort(own);
    return own[kRounds / 2];
  };
  say("{:13} M={:<4} driver {:.2f} us, plan {:+.2f}, kl_matmul {:+.2f}", format, tokens, median_beyond_driver(0),
      median_beyond_driver(1), median_beyond_driver(2));
}

}  // namespace

void launch_trial() {
  const Session session(create_context({"cuda"}));
  const CudaClient current(session.device_id());  // As in a program that uses CUDA itself.
  for (const char* format : {"nf4", "int4_grouped", "q4_k"}) {
    for (const int64_t tokens : {1, 16, 64, 256}) time_layer(session, format, tokens);
  }
}

}  // namespace kernlet::check
