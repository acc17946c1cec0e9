// The terms in which a family declares its operations, and the job as a backend reads it by those names.
//
// A declaration is a struct with the operation's kName, a Slot for each operand, the names of the axes along which it
// may be cut, and its Options. A vector has rank 1. A matrix has rank 2, strides and packed rows. An operand of type 0
// is absent.
#pragma once

#include <kernlet/plugin.h>

namespace kernlet {

enum class Access : uint8_t {
  kRead = KL_READ,
  kWrite = KL_WRITE,
  kUpdate = KL_UPDATE,
  kCollect  // In a staged call, room on the device that only the step's `collect` reads. It has no host memory.
};

// An operand's place in a job, and its name in messages. `Struct` is kl_tensor or kl_quantized.
template <class Struct>
struct Slot {
  int index;
  const char* name;
  Access access = Access::kRead;

  [[nodiscard]] constexpr Slot named(const char* other) const { return {index, other, access}; }
  [[nodiscard]] constexpr Slot with(Access other) const { return {index, name, other}; }
};
using TensorSlot = Slot<kl_tensor>;
using QuantizedSlot = Slot<kl_quantized>;

template <class... Operations>
struct OperationList {};

class JobView {
 public:
  explicit JobView(const kl_job& job) : job_(job) {}

  template <class Struct>
  [[nodiscard]] const Struct& operator[](const Slot<Struct>& slot) const {
    static constexpr Struct kAbsent{};
    return slot.index < job_.operand_count ? *static_cast<const Struct*>(job_.operands[slot.index]) : kAbsent;
  }
  // Null if the operand is absent.
  template <class T>
  [[nodiscard]] T* data(const TensorSlot& slot) const {
    const kl_tensor& tensor = (*this)[slot];
    return tensor.dtype != 0 ? static_cast<T*>(tensor.data) : nullptr;
  }
  template <class Operation>
  [[nodiscard]] const typename Operation::Options& options() const {
    return *static_cast<const typename Operation::Options*>(job_.options);
  }
  [[nodiscard]] int operand_count() const { return static_cast<int>(job_.operand_count); }
  [[nodiscard]] const kl_extent& axis(int index) const { return job_.axes[index]; }
  [[nodiscard]] const kl_forced& forced() const { return job_.forced; }
  [[nodiscard]] const kl_call& call() const { return *job_.call; }

 private:
  const kl_job& job_;
};

}  // namespace kernlet
