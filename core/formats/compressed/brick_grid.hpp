// How the high level sees any array as planes, rows and columns, and cuts it into bricks.
#pragma once

#include "core/formats/compressed/arithmetic.hpp"
#include "core/formats/compressed/selection.hpp"

namespace kernlet::compressed {

// A brick has up to 32 lanes. Lane y passes through row y of each plane in turn, kSkew steps behind lane y - 1.
constexpr int kBrickLanes = 32;
constexpr int kSkew = 2;
constexpr int kLongestLane = 1024;
constexpr int kBlockSteps = 32;  // The steps between two transpositions. No brick of a solid is wider.
constexpr int kMostSteps = round_up(kLongestLane + kSkew * (kBrickLanes - 1), kBlockSteps);

// A box of bricks, along planes, rows and columns.
struct BrickBox {
  i64 first[3];
  i64 count[3];

  [[nodiscard]] KL_PORTABLE i64 size() const { return count[0] * count[1] * count[2]; }
};

// Where the value of a plane, row and column lies in memory, counted in values.
struct Pitches {
  i64 plane;
  i64 row;
  i64 skipped;  // What the memory lacks at its start.

  [[nodiscard]] KL_PORTABLE i64 offset(const i64 (&at)[3]) const {
    return at[0] * plane + at[1] * row + at[2] - skipped;
  }
};

struct Brick {
  i64 number;
  i64 corner[3];
  int depth;
  int height;
  int width;

  // The steps until a lane first starts a row, as if it had been passing rows all along.
  [[nodiscard]] KL_PORTABLE int steps_to_row(int lane) const { return kSkew * lane % width; }
  [[nodiscard]] KL_PORTABLE int steps() const { return round_up(depth * width + kSkew * (height - 1), kBlockSteps); }
};

struct BrickGrid {
  i64 values = 0;
  i64 extents[3] = {};  // Unless the array is a solid, it may end before the last plane does.
  i64 sides[3] = {1, 1, 1};
  i64 bricks[3] = {};
  bool is_solid = false;   // The planes are the array's own, and predict each other.
  bool is_folded = false;  // Not even the rows are its own.

  // An axis that is too short is merged with the one before it.
  template <class Extent>
  static KL_OUT_OF_LINE BrickGrid of(int dtype, int rank, const Extent* shape) {
    constexpr i64 kShortestAxis = 16;
    constexpr i64 kFewestPlanes = 8;
    BrickGrid grid;
    i64 planes = 1;
    i64 rows = 1;
    i64 columns = 1;
    KL_NO_UNROLL
    for (int axis = rank - 1; axis >= 0; --axis)
      (columns < kShortestAxis ? columns : (rows < kShortestAxis ? rows : planes)) *= static_cast<i64>(shape[axis]);
    grid.values = planes * rows * columns;
    if (grid.values == 0) return grid;
    const i64 longest = dtype == F64::kDtype ? kLongestLane / 2 : kLongestLane;
    grid.is_solid = planes >= kFewestPlanes && rows * columns < i64{1} << 31;
    grid.is_folded = rows < kShortestAxis;
    if (grid.is_folded) columns = greater(share_of(divide_up<i64>(grid.values, kBrickLanes), longest), kShortestAxis);
    if (!grid.is_solid) {
      const i64 all_rows = divide_up(grid.values, columns);
      rows = share_of(all_rows, kBrickLanes);
      planes = divide_up(all_rows, rows);
    }
    grid.cut(2, columns, grid.is_solid ? kBlockSteps : longest);
    grid.cut(1, rows, kBrickLanes);
    grid.cut(0, planes, longest / grid.sides[2]);
    return grid;
  }

  [[nodiscard]] KL_PORTABLE i64 count() const { return bricks[0] * bricks[1] * bricks[2]; }
  [[nodiscard]] KL_PORTABLE i64 brick_values() const { return sides[0] * sides[1] * sides[2]; }
  [[nodiscard]] KL_PORTABLE Pitches pitches() const { return {extents[1] * extents[2], extents[2], 0}; }

  // Brick `index` of a box, in row-major order.
  [[nodiscard]] KL_PORTABLE Brick brick(const BrickBox& box, i64 index) const {
    const i64 row = index / box.count[2];
    const i64 plane = row / box.count[1];
    const i64 at[] = {box.first[0] + plane, box.first[1] + row - plane * box.count[1],
                      box.first[2] + index - row * box.count[2]};
    const auto side = [&](int axis) {
      return static_cast<int>(lesser(sides[axis], extents[axis] - at[axis] * sides[axis]));
    };
    return {(at[0] * bricks[1] + at[1]) * bricks[2] + at[2],
            {at[0] * sides[0], at[1] * sides[1], at[2] * sides[2]},
            side(0),
            side(1),
            side(2)};
  }

  // The values that a lane of the brick passes.
  [[nodiscard]] KL_PORTABLE int lane_length(const Brick& brick, int lane) const {
    const Pitches own = pitches();
    const i64 left = lane < brick.height ? values - own.offset(brick.corner) - lane * own.row : 0;
    if (left >= brick.depth * own.plane) return brick.depth * brick.width;
    if (left <= 0) return 0;
    const i64 planes = left / own.plane;
    return static_cast<int>(planes * brick.width + lesser<i64>(left - planes * own.plane, brick.width));
  }

  // The smallest box of bricks around a selection that is not empty.
  [[nodiscard]] KL_OUT_OF_LINE BrickBox around(const Selection& wanted) const {
    i64 box_values = 1;
    KL_NO_UNROLL
    for (int axis = 0; axis < wanted.rank; ++axis) box_values *= wanted.lengths[axis];
    const i64 ends[] = {wanted.begin(), wanted.end() - 1};
    const i64 corners[] = {wanted.index_of(0), wanted.index_of(box_values - 1)};
    BrickBox box{};
    KL_NO_UNROLL
    for (i64 axis = 2, stride = 1; axis >= 0; stride *= extents[axis--]) {
      const bool is_own_axis = wanted.is_box() && (axis == 2 ? !is_folded : axis == 1 && is_solid);
      const i64 low = (is_own_axis ? corners : ends)[0] / stride;
      const i64 high = (is_own_axis ? corners : ends)[1] / stride;
      const bool wraps = !is_own_axis && low / extents[axis] != high / extents[axis];
      box.first[axis] = wraps ? 0 : low % extents[axis] / sides[axis];
      box.count[axis] = wraps ? bricks[axis] : high % extents[axis] / sides[axis] + 1 - box.first[axis];
    }
    return box;
  }

 private:
  // The size of the fewest equal parts that are no longer than `most`.
  static KL_PORTABLE i64 share_of(i64 length, i64 most) { return divide_up(length, divide_up(length, most)); }

  KL_PORTABLE void cut(int axis, i64 extent, i64 most) {
    extents[axis] = extent;
    sides[axis] = share_of(extent, most);
    bricks[axis] = divide_up(extent, sides[axis]);
  }
};

// The start of a brick. One that is constant or raw has only the fields before the weights.
struct BrickHead {
  enum Kind : u8 { kSteps, kExact, kConstant, kRaw };
  static constexpr int kTaps = 13;
  static constexpr int kWeightBits = 11;  // After the binary point.
  static constexpr int kShortBytes = 16;

  u32 checksum;  // As a chunk's.
  u8 kind;
  u8 low_halves;  // In f64, an integer may have one or two low halfwords that are stored as they are.
  u8 is_padded;   // The brick's last halfword only fills the word.
  u8 unused;
  u32 usual[2];  // The bits of the usual exception, or of the constant.
  short weights[kTaps + 1];

  static KL_PORTABLE BrickHead of(Kind kind) { return {0, kind, 0, 0, 0, {}, {}}; }

  [[nodiscard]] KL_PORTABLE bool is_coded() const { return kind <= kExact; }
  [[nodiscard]] KL_PORTABLE int bytes() const { return is_coded() ? sizeof(BrickHead) : kShortBytes; }
  [[nodiscard]] KL_PORTABLE u64 usual_bits() const { return usual[0] | u64{usual[1]} << 32; }
  KL_PORTABLE void set_usual(u64 bits) {
    usual[0] = static_cast<u32>(bits);
    usual[1] = static_cast<u32>(bits >> 32);
  }

  [[nodiscard]] KL_PORTABLE bool is_possible(int dtype) const {
    return kind <= kRaw && low_halves <= (dtype == F64::kDtype ? 2 : 0) && is_padded <= 1 && unused == 0;
  }
};

KL_PORTABLE i64 most_brick_bytes(i64 values, int dtype) {
  return BrickHead::kShortBytes + round_up<i64>(values * bytes_of_dtype(dtype), 4);
}

}  // namespace kernlet::compressed
