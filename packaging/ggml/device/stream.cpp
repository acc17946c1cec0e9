#include "packaging/ggml/device/stream.hpp"

#include <algorithm>
#include <utility>

#include "core/base/format.hpp"
#include "packaging/ggml/host/host.hpp"
#include "packaging/ggml/lower/lowering.hpp"

namespace kernlet::ggml {

Stream::Stream(Device& device)
    : device_(device),
      context_(device.context()),
      stream_(kl::make_stream(context_)),
      event_(context_),
      report_(kl::allocate(context_, KL_CPU, sizeof(kl_report))) {
  *report() = {};
}

// Its kernels may still be writing the arena and the report.
Stream::~Stream() {
  if (kl_event_record(context_.get(), event_.get(), stream_.get()) == KL_OK)
    kl_event_synchronize(context_.get(), event_.get());
}

void* Stream::ready() {
  is_busy_ = true;
  device_.order_after_uploads(stream_.get(), seen_uploads_);
  return stream_.get();
}

void Stream::copy(const void* from, void* to, size_t bytes) {
  kl::check(kl_queue_copy(context_.get(), from, to, bytes, ready()));
}

void Stream::wait_for(void* event) { kl::check(kl_queue_wait(context_.get(), event, ready())); }

// ggml asks several times for each token, mostly of a stream that has nothing to do.
void Stream::synchronize() {
  if (!std::exchange(is_busy_, false)) return;
  event_.record(stream_.get());
  event_.synchronize();
  if (report()->status != KL_OK && kl_report_take(context_.get(), report(), stream_.get()) != KL_OK)
    log_error(kl_last_error());
}

Stream::Known& Stream::learn(const Cgraph& graph, uint64_t fingerprint) {
  // Partial offload cuts a model into many small graphs, and a server meets many shapes of a large one.
  constexpr size_t kMostSteps = 8192;
  constexpr size_t kStepsOfAnyGraph = 16;
  constexpr size_t kArenaGranule = 2 << 20;
  std::list<Known> fresh;
  Program& program = fresh.emplace_back(context_, fingerprint).program;
  lower(graph, device_.info().has_fast_bf16, program);
  if (const size_t bytes = program.place(); bytes > arena_bytes_) {
    synchronize();
    known_.clear();
    arena_.reset();
    arena_bytes_ = 0;
    arena_ = kl::allocate(context_, context_.on_device({}).device, round_up(bytes, kArenaGranule));
    arena_bytes_ = round_up(bytes, kArenaGranule);
  }
  program.use_arena(static_cast<std::byte*>(arena_.get()));
  log_debug(formatted("a graph of {} nodes takes {} calls, with {} bytes of its own", graph.node_count, program.size(),
                      arena_bytes_));

  size_t steps = 0;
  const auto is_too_old = [&](const Known& each) {
    return (steps += kStepsOfAnyGraph + each.program.size()) > kMostSteps;
  };
  known_.erase(std::ranges::find_if(known_, is_too_old), known_.end());
  known_.splice(known_.begin(), fresh);
  return known_.front();
}

Stream::Known& Stream::recall(const Cgraph& graph) {
  if (const uint64_t now = device_.generation(); std::exchange(generation_, now) != now) known_.clear();
  const uint64_t uid = Host::get().has_graph_uids() ? graph.uid : 0;
  auto found = uid != 0 ? std::ranges::find(known_, uid, &Known::uid) : known_.end();
  if (found == known_.end()) {
    const uint64_t fingerprint = fingerprint_of(graph);
    found = std::ranges::find(known_, fingerprint, &Known::fingerprint);
    if (found == known_.end()) {
      learn(graph, fingerprint);
      found = known_.begin();
    }
  }
  known_.splice(known_.begin(), known_, found);
  found->uid = uid;
  return *found;
}

// If the driver refuses, for want of memory perhaps, the program goes on being queued call by call.
void Stream::capture(Known& known) {
  auto queue = [&]() -> kl_status {
    try {
      known.program.queue(stream_.get(), report());
      return KL_OK;
    } catch (const std::exception& error) {
      return kl_fail(KL_INTERNAL, "capture", error.what());
    }
  };
  void* graph = nullptr;
  if (kl_graph_capture(
          context_.get(), stream_.get(), [](void* own) { return (*static_cast<decltype(queue)*>(own))(); }, &queue,
          &graph) == KL_OK)
    known.captured.reset(graph, [context = context_.get()](void* own) { kl_graph_destroy(context, own); });
}

// A graph is captured after its second run has been queued, while the GPU works on that.
void Stream::compute(const Cgraph& graph) {
  constexpr size_t kFewestCapturedSteps = 3;
  Known& known = recall(graph);
  if (known.captured) return kl::check(kl_graph_launch(context_.get(), known.captured.get(), ready()));
  known.program.queue(ready(), report());
  ++known.runs;
  if (known.runs == 2 && device_.is_gpu() && known.program.size() >= kFewestCapturedSteps) capture(known);
}

}  // namespace kernlet::ggml
