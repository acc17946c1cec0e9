// Carries the host operands of a step through device memory.
//
// A buffer that changes from piece to piece has two places on the device. While the kernel of one piece runs on the
// caller's stream, the next piece is uploaded on a second stream and the one before is downloaded on a third.
#pragma once

#include "core/runtime/planner.hpp"
#include "core/runtime/transfers.hpp"

namespace kernlet {

// Whether the operand has bytes that the device cannot use in place.
bool needs_staging(const Operand& operand, const Device& device);

// Where a step's host buffers go in the device's memory, for one cut.
struct StagingLayout {
  struct Slot {
    size_t operand;
    int buffer;
    int64_t offset;
    int64_t second_place;  // From the first. 0 if every piece has the same buffer, which then travels once.
  };

  StagingLayout(const Step& step, const Piece& first, const Device& device);

  // The operands with each staged buffer at the pointer that `place` gives for its slot's index.
  [[nodiscard]] Operands on_device(Operands operands, const Device& device,
                                   const std::function<void*(size_t)>& place) const;

  std::vector<Slot> slots;
  int64_t bytes = 0;
};

class Staging {
 public:
  using Run = std::function<void(const Piece&, const Operands&)>;
  using Done = std::function<void(const Piece&)>;

  Staging(Device& device, Lanes& lanes, void* stream);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  // Even after a failure, nothing touches the caller's memory from here on.
  ~Staging();

  // Calls `run` for each piece, with operands in `memory`, and later `done`. Returns when all results are on the host.
  void run(const Step& step, const Piece& first, void* memory, const Run& run, const Done& done);

 private:
  void use_three_streams();
  void hand_over(void* from, void* to);

  Device& device_;
  Lanes& lanes_;
  std::unique_ptr<Lane> lane_;
  void* stream_;
  void* up_stream_;
  void* down_stream_;
  bool finished_ = false;
};

}  // namespace kernlet
