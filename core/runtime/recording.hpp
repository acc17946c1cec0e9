// The steps of one call as the backend has chosen them, to be run again on other buffers.
//
// The call is recorded on stand-in addresses, whose high bits hold the number of a buffer. So each pointer that reaches
// the backend says which buffer it points into, and how far.
#pragma once

#include <list>
#include <span>

#include "core/runtime/job.hpp"
#include "core/runtime/placement.hpp"

namespace kernlet {

class Recording {
 public:
  // A backend may depend on this much of an address's alignment.
  static constexpr uintptr_t kKeptAlignment = 16;

  // For a buffer whose real address has this remainder.
  static void* stand_in(size_t buffer, uintptr_t remainder);
  static kl_buffer stand_in_for_scratch();

  explicit Recording(const Backend& backend) : backend_(backend) {}
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

  // The call tells these as it goes.
  void note_operands(const Operands& operands, const Device& device);
  void note_step(const ChosenJob& chosen);
  void note_zeroing(void* data, int64_t bytes);
  void note_scratch(uint64_t used_bytes) { used_scratch_ = used_bytes; }
  // For a call that stages its operands, or reads them on the host.
  void forbid_replay() { can_replay_ = false; }

  [[nodiscard]] const Backend& backend() const { return backend_; }
  // With room to align a buffer that starts anywhere.
  [[nodiscard]] uint64_t scratch_bytes() const { return used_scratch_ == 0 ? 0 : used_scratch_ + kAlignment; }
  // Whether a step has this split, or there are no steps.
  [[nodiscard]] bool has_split(int64_t split_k) const;
  [[nodiscard]] std::string describe_steps() const;

  // Points the steps at the buffers, for one thread at a time. False if anything is unlike the recorded call, or wrong:
  // the operation itself then knows what to do or to say.
  [[nodiscard]] bool bind(std::span<void* const> addresses, const kl_call& call, Device& device);
  // `options`, if set, stand for those of every step.
  void replay(kl_call call, Device& device, const void* options);
  // The first replay may still load helper kernels.
  [[nodiscard]] Device::Purpose purpose() const {
    return has_replayed_ ? Device::Purpose::kQueueing : Device::Purpose::kAnything;
  }

 private:
  static constexpr int32_t kZeroing = -1;

  struct RecordedStep {
    const char* name = nullptr;
    int32_t operation = kZeroing;
    Operands operands = {};
    std::vector<const void*> pointers = {};
    std::vector<uint64_t> options = {};
    kl_job job = {};
    kl_choice choice = {};
    kl_buffer scratch = {};  // Or the bytes to zero.
  };

  struct Relocation {
    void** pointer;
    size_t buffer;  // 0 is the scratch, and the caller's addresses follow.
    int64_t offset;
  };

  void relocate(void*& pointer);
  bool are_in_their_places(const kl_call& call, Device& device);

  const Backend& backend_;
  std::list<RecordedStep> steps_;
  std::vector<Relocation> relocations_;
  std::vector<Buffer> buffers_;  // The operands', and then the scratch and the report.
  std::vector<const Buffer*> sorted_buffers_;
  uint64_t used_scratch_ = 0;
  bool can_replay_ = true;
  bool has_asked_driver_ = false;
  bool has_replayed_ = false;
  kl_report* checked_report_ = nullptr;
};

}  // namespace kernlet
