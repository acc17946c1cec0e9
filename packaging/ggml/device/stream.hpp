// What ggml calls a backend: a stream of a device, which remembers the graphs that it has run.
#pragma once

#include <list>
#include <optional>

#include "packaging/ggml/device/device.hpp"
#include "packaging/ggml/graph/program.hpp"

namespace kernlet::ggml {

// One thread at a time may use it.
class Stream {
 public:
  explicit Stream(Device& device);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  [[nodiscard]] Device& device() const { return device_; }

  void compute(const Cgraph& graph);
  void copy(const void* from, void* to, size_t bytes);
  void record(const OwnedEvent& event) { event.record(ready()); }
  void wait_for(void* event);
  void wait_for(Stream& other) { wait_for(other.event_.record(other.ready())); }
  void synchronize();

 private:
  struct Known {
    Known(const kl::Context& context, uint64_t fingerprint) : fingerprint(fingerprint), program(context) {}

    uint64_t fingerprint;
    uint64_t uid = 0;
    Program program;
    int64_t runs = 0;
    std::shared_ptr<void> captured;
  };

  // The handle to queue on, after the device's uploads.
  void* ready();
  Known& recall(const Cgraph& graph);
  Known& learn(const Cgraph& graph, uint64_t fingerprint);
  void capture(Known& known);
  [[nodiscard]] kl_report* report() const { return static_cast<kl_report*>(report_.get()); }

  Device& device_;
  const kl::Context& context_;
  kl::Stream stream_;
  OwnedEvent event_;
  kl::Memory report_;  // Pinned.
  uint64_t seen_uploads_ = 0;
  bool is_busy_ = false;

  // For the values that have no room in ggml's buffers.
  kl::Memory arena_;
  size_t arena_bytes_ = 0;
  std::list<Known> known_;  // The latest first.
  uint64_t generation_ = 0;
};

}  // namespace kernlet::ggml
