// Encodes and decodes the bricks of the high level. Each instruction set supplies the inner loops.
#pragma once

#include <memory>
#include <span>

#include "core/cpu/compress/chunks.hpp"
#include "core/formats/compressed/brick_fit.hpp"
#include "core/formats/compressed/frequencies.hpp"

namespace kernlet::cpu {

// A coder may touch this many bytes beyond a brick's.
constexpr int kBrickOverrun = 512;

struct SymbolTables {
  u32 of_symbols[compressed::kContexts * compressed::kSymbols + 1];  // The last is the idle span.
  u32 of_cells[compressed::kContexts * compressed::kCells];
};

// A thread's memory for one brick. Lane y has its value i at step i + 2y, and is absent at the other steps.
struct BrickWork {
  static constexpr int kPitch = compressed::kMostSteps + 16;  // Rows at this distance share no set of the cache.

  alignas(64) int integers[compressed::kBrickLanes][kPitch];
  alignas(64) u16 symbols[compressed::kMostSteps][compressed::kBrickLanes];  // With their contexts.
  alignas(64) u64 rests[compressed::kBrickLanes][kPitch];
  alignas(64) u16 halves[(compressed::kBrickLanes * compressed::kLongestLane * 4 + 2 * kBrickOverrun) / 2 + 32];

  compressed::Brick brick;
  compressed::BrickHead head;
  int dtype;
  bool is_solid;
  int lengths[compressed::kBrickLanes];
  u32 steps_to_row[compressed::kBrickLanes];
  const SymbolTables* tables;
  // The halfwords after the head. The raw bits and the rests go up from `front`, and a decoder's rANS down from `back`.
  u16* front;
  u16* back;

  // These move the rests of the block that starts at a step, and return false if they pass `back`.
  bool write_rests(int step);
  bool read_rests(int step);
};

// The rows of neighbouring lanes in one plane, and where their values go.
struct BrickRows {
  const int* integers;
  u8* to;
  int length;
  int count = 1;
  i64 pitch = 0;  // This and the next are in bytes.
  i64 prefetched = 0;

  void next() {
    integers += BrickWork::kPitch + compressed::kSkew;
    to += pitch;
    --count;
  }
};

template <class Real>
struct BrickRowLoops {
  // Returns whether any is kOther.
  bool (*to_integers)(const compressed::BrickValues<Real>& map, const compressed::Quantizer<Real>& quantizer,
                      const u8* values, int count, int* to);
  // For values that have no rests.
  void (*to_values)(const compressed::BrickValues<Real>& map, Real step, BrickRows rows);
};

struct BrickLoops {
  BrickRowLoops<float> floats;
  BrickRowLoops<double> doubles;
  // Adds the products of each sample's features.
  void (*add_samples)(const compressed::Neighbourhood& around, const compressed::SampleRow& sample, bool is_solid,
                      compressed::NormalEquations& equations);
  // These return false if the halfwords do not fit, or are malformed. `has_rests` says whether any value has one.
  bool (*encode)(BrickWork& work, bool has_rests);
  bool (*decode)(BrickWork& work, bool& has_rests);
};

// Calls `visit(lane, step, index, count)` for each row of a brick, with the step and the array's index of its first
// value.
template <class Visit>
void for_each_row(const compressed::BrickGrid& grid, const compressed::Brick& brick, const Visit& visit) {
  const compressed::Pitches pitches = grid.pitches();
  const i64 first = pitches.offset(brick.corner);
  for (int plane = 0; plane < brick.depth; ++plane) {
    i64 index = first + plane * pitches.plane;
    for (int lane = 0; lane < brick.height && index < grid.values; ++lane, index += pitches.row) {
      visit(lane, plane * brick.width + compressed::kSkew * lane, index,
            static_cast<int>(std::min<i64>(brick.width, grid.values - index)));
    }
  }
}

class BrickCodec {
 public:
  struct Input {
    const u8* data;
    compressed::Pitches pitches;
  };

  // With memory for as many of the job's threads as `bricks` can use.
  BrickCodec(const Job& job, const compressed::Header& header, int64_t bricks);

  [[nodiscard]] const compressed::BrickGrid& grid() const { return grid_; }

  // Returns the brick's size.
  int encode(int worker, const compressed::Brick& brick, const Input& input, const ErrorBound& bound, u8* to);
  // Returns false if the brick is damaged.
  bool decode(int worker, const compressed::Brick& brick, std::span<const u8> bytes,
              const compressed::Selection& wanted, u8* y);

 private:
  BrickWork& start(int worker, const compressed::Brick& brick);

  const Variant& variant_;
  compressed::BrickGrid grid_;
  int dtype_;
  double step_;
  std::unique_ptr<BrickWork[]> work_;
};

}  // namespace kernlet::cpu
