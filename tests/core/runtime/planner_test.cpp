#include "core/runtime/planner.hpp"

#include <set>

#include "tests/support/support.hpp"

namespace kernlet::test {

TEST_CASE("pieces cover the work once, start on steps, and fit whenever any cut does") {
  check::Random random(1);
  for (int trial = 0; trial < 300; ++trial) {
    const Axes axes = {Axis{1 + random.below(90), 1 + random.below(12)},
                       Axis{1 + random.below(40), 1 + random.below(3)}};
    const int64_t weights[] = {random.below(50), random.below(50), random.below(4)};
    const auto cost = [&](const Piece& piece) {
      return weights[0] * piece[0].length() + weights[1] * piece[1].length() +
             weights[2] * piece[0].length() * piece[1].length();
    };
    const int64_t finest =
        cost({Range{0, std::min(axes[0].step, axes[0].length)}, Range{0, std::min(axes[1].step, axes[1].length)}});
    const int64_t budget = random.below(4000);

    std::vector<int> visits(axes[0].length * axes[1].length);
    bool sound = true;
    for_each_piece(axes, choose_first_piece(axes, budget, cost), [&](const Piece& piece) {
      sound = sound && cost(piece) <= std::max(budget, finest) && piece[0].begin % axes[0].step == 0 &&
              piece[1].begin % axes[1].step == 0;
      for (int64_t i = piece[0].begin; i < piece[0].end; ++i) {
        for (int64_t j = piece[1].begin; j < piece[1].end; ++j) ++visits.at(i * axes[1].length + j);
      }
    });
    INFO(trial);
    CHECK(sound);
    CHECK(std::ranges::count(visits, 1) == std::ssize(visits));
  }
}

TEST_CASE("four axes are cut into pieces that fit, and every shape of piece is visited") {
  check::Random random(3);
  for (int trial = 0; trial < 100; ++trial) {
    Axes axes;
    for (Axis& axis : axes) axis = {1 + random.below(9), 1 + random.below(3)};
    const int64_t budget = size_of(finest_piece(axes)) + random.below(200);
    const Piece first = choose_first_piece(axes, budget, size_of);
    const auto shape = [](const Piece& piece) {
      return Shape{piece[0].length(), piece[1].length(), piece[2].length(), piece[3].length()};
    };
    std::set<Shape> shapes;
    std::set<Shape> starts;
    int64_t covered = 0;
    for_each_piece(axes, first, [&](const Piece& piece) {
      shapes.insert(shape(piece));
      if (starts.insert({piece[0].begin, piece[1].begin, piece[2].begin, piece[3].begin}).second)
        covered += size_of(piece);
    });
    for_each_shape(axes, first, [&](const Piece& piece) { shapes.erase(shape(piece)); });
    INFO(trial);
    CHECK(size_of(first) <= budget);
    CHECK(covered == size_of(whole_of(axes)));
    CHECK(shapes.empty());
  }
}

TEST_CASE("no overlap of regions is missed, and columns of one matrix are told apart") {
  static char memory[400];
  check::Random random(2);
  for (int trial = 0; trial < 5000; ++trial) {
    const int64_t pitch = 1 + random.below(12);
    const auto region = [&](int64_t own_pitch) {
      return Region{memory + random.below(60), random.below(own_pitch + 1), random.below(6), own_pitch};
    };
    const Region a = region(pitch);
    const Region b = region(trial % 2 == 0 ? pitch : 1 + random.below(12));
    std::set<void*> bytes;
    for (const Region& each : {a, b}) {
      for (int64_t i = 0; i < each.bytes(); ++i) {
        bytes.insert(advance(each.data, i / each.row_bytes * each.pitch + i % each.row_bytes));
      }
    }
    const bool shared = std::ssize(bytes) < a.bytes() + b.bytes();
    INFO(trial);
    if (shared || a.pitch == b.pitch) REQUIRE(overlap(a, b) == shared);
  }
}

}  // namespace kernlet::test
