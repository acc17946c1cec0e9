// A GPU, or with KERNLET_DEVICE=cpu the CPU, and the copies that ggml makes without a stream.
#pragma once

#include <atomic>
#include <kernlet/kernlet.hpp>
#include <mutex>
#include <string>
#include <vector>

namespace kernlet::ggml {

struct DeviceInfo {
  std::string choice;  // As kl_context_options names it.
  std::string description;
  std::string pci_address = {};
  bool has_fast_bf16 = true;
};

// Those that have their plugins. Throws the reason and the remedy if there is none.
std::vector<DeviceInfo> find_devices();

// An event of a context's.
class OwnedEvent {
 public:
  explicit OwnedEvent(const kl::Context& context);
  OwnedEvent(const OwnedEvent&) = delete;
  OwnedEvent& operator=(const OwnedEvent&) = delete;
  ~OwnedEvent() { kl_event_destroy(context_.get(), event_); }

  [[nodiscard]] void* get() const { return event_; }
  // Gives the event.
  void* record(void* stream) const;
  void synchronize() const { kl::check(kl_event_synchronize(context_.get(), event_)); }

 private:
  const kl::Context& context_;
  void* event_ = nullptr;
};

// It lasts as long as the process, as ggml's registry expects. Threads may share it.
class Device {
 public:
  explicit Device(DeviceInfo info) : info_(std::move(info)) {}

  [[nodiscard]] const DeviceInfo& info() const { return info_; }
  // Makes it at the first call, so that a GPU that is not used holds no memory.
  const kl::Context& context() { return opened().context; }
  [[nodiscard]] bool is_gpu() const { return info_.choice != "cpu"; }

  // These return once the host's memory is free again. A small upload may still be under way.
  void upload(const void* from, void* to, size_t bytes);
  void copy(const void* from, void* to, size_t bytes);
  void fill(uint8_t value, void* to, size_t bytes);
  void finish_uploads();
  // Makes the stream wait for those uploads. `seen` is the stream's own count of them.
  void order_after_uploads(void* stream, uint64_t& seen);

  // It rises whenever a buffer is freed, and so ends the life of every address that a stream has kept.
  [[nodiscard]] uint64_t generation() const { return generation_; }
  void note_free() { ++generation_; }

  // ggml cannot hear of a failed copy, so the device then fails every graph.
  void note_failure(const std::string& reason) noexcept;
  [[nodiscard]] bool has_failed() const { return has_failed_; }

 private:
  struct Opened {
    explicit Opened(const std::string& choice);

    kl::Context context;
    kl::Stream stream;
    OwnedEvent event;
  };

  Opened& opened();

  DeviceInfo info_;
  std::mutex opening_;
  std::atomic<Opened*> opened_ = nullptr;
  std::atomic<uint64_t> uploads_ = 0;
  std::atomic<uint64_t> generation_ = 0;
  std::atomic<bool> has_failed_ = false;
};

}  // namespace kernlet::ggml
