// Rounds some columns of a row again, on the scales that it has, and feeds each one's error to those that follow.
#pragma once

#include "core/formats/search/candidates.hpp"
#include "core/formats/search/jobs.hpp"
#include "core/formats/search/lanes.hpp"
#include "core/formats/search/octets.hpp"

namespace kernlet::search {

// The vector layer of a GPU's thread.
struct OneLane {
  static constexpr int kLanes = 1;
  using Floats = float;
  using Ints = int;
  using Table = const float*;

  static KL_PORTABLE Table table_of(const float* sixteen) { return sixteen; }
  static KL_PORTABLE float look_up(Table table, int rank) { return table[rank]; }
};

// `Backend` is as in BlockSearch. A team of kTeam threads shares the row: `rank()` is this one's place among them, and
// `meet()` waits for all, and shows each what the others wrote.
template <class Backend>
class RowRounding {
 public:
  KL_PORTABLE RowRounding(const Backend& backend, const ColumnsJob& job, i64 row)
      : backend_(backend),
        job_(job),
        s_(job.scheme),
        row_(row),
        x_(job.x + row * job.count),
        y_(job.y + row * job.count) {}

  KL_PORTABLE void run() const {
    const int step = s_.book.grid_points > 0 ? kOctetLength : 1;
    const int count = job_.count;
    for (int i = backend_.rank(); i < count; i += Backend::kTeam) y_[i] = 0;
    KL_NO_UNROLL
    for (int first = 0; first < count; first += step) {
      backend_.meet();
      if (backend_.rank() == 0) round(first, step);
      backend_.meet();
      KL_NO_UNROLL
      for (int from = first; from < first + step; ++from) {
        const float error = x_[from] - y_[from];
        const float* shares = job_.feedback + i64{from} * count;
        float* sums = y_;
        for (int i = first + step + backend_.rank(); i < count; i += Backend::kTeam)
          sums[i] += rounded_product(error, shares[i]);
      }
    }
  }

 private:
  // A faulty column keeps its codes, and gives NaN.
  KL_PORTABLE void round(int first, int step) const {
    const int column = job_.columns[first];
    float targets[kOctetLength];
    bool is_sound = true;
    KL_NO_UNROLL
    for (int i = 0; i < step; ++i) {
      targets[i] = x_[first + i] + y_[first + i];
      y_[first + i] = float_from_bits(kNanBits);
      const int own = job_.columns[first + i];
      if (own < 0 || own >= job_.q.columns || own % step != i || own / step != column / step) {
        backend_.report(Fault::kBadIndex, first + i);
        is_sound = false;
      } else if (!is_finite(targets[i])) {
        backend_.report(Fault::kNotFinite, (job_.first_row + row_) * job_.count + first + i);
        is_sound = false;
      }
    }
    if (!is_sound) return;

    const StoredBlock block(s_, job_.q, row_, column);
    const auto place = static_cast<int>(job_.q.index_of(row_, column) - block.first);
    const Scale stored = block.scale(s_.sub_block == 0 ? 0 : place >> (s_.sub_block == kRunLength ? 5 : 4));
    const float scale = scale_of(s_, stored);
    const float inverse = magnitude_bits(scale) >= kSmallestNormalBits ? 1 / scale : 0;
    if (step == kOctetLength) return round_octet(first, targets, block, place, scale, inverse);
    const bool has_zero = s_.zeros == Zeros::kInteger;
    const float zero = has_zero ? static_cast<float>(stored.minimum) : 0;
    const float offset = has_zero || s_.zeros == Zeros::kNone ? 0 : offset_of(s_, stored);
    const int rank = Lanes<OneLane>::Rounding(s_.book).rank_at(rounded_product(targets[0] - offset, inverse) + zero);
    block.put_ranks(place, &rank, 1);
    y_[first] =
        rounded_product(scale, s_.book.has_table ? s_.book.levels[rank] : static_cast<float>(rank) - zero) + offset;
  }

  KL_PORTABLE void round_octet(int first, float* targets, const StoredBlock& block, int place, float scale,
                               float inverse) const {
    float weights[kOctetLength];
    float heaviest = 0x1p-100F;
    KL_NO_UNROLL
    for (int i = 0; i < kOctetLength; ++i) {
      targets[i] = clamped(rounded_product(targets[i], inverse), -0x1p10F, 0x1p10F);
      const float weight = job_.feedback[i64{first + i} * (job_.count + 1)];
      weights[i] = weight > 0 ? lesser(weight, kLargestFloat) : 0;
      heaviest = greater(heaviest, weights[i]);
    }
    KL_NO_UNROLL
    for (float& weight : weights) weight = weight / heaviest + 0x1p-20F;
    const RoundedOctet octet(backend_, s_.book, targets, weights, 1);
    block.put_octet(place / kOctetLength, octet.points, octet.signs);
    KL_NO_UNROLL
    for (int i = 0; i < kOctetLength; ++i) y_[first + i] = rounded_product(scale, octet.level(s_.book, i));
  }

  const Backend& backend_;
  const ColumnsJob& job_;
  const Scheme& s_;
  i64 row_;
  const float* x_;
  float* y_;
};

}  // namespace kernlet::search
