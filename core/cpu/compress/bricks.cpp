#include "core/cpu/compress/bricks.hpp"

#include "core/base/fork.hpp"
#include "core/cpu/prefetch.hpp"
#include "core/cpu/variants/variant.hpp"

namespace kernlet::cpu {
namespace {

using namespace compressed;

const SymbolTables& symbol_tables() {
  return made_once([] {
    auto* tables = new SymbolTables{};
    for (int index = 0; index < kContexts * kSymbols; ++index) {
      const u32 span = tables->of_symbols[index] = span_of(index / kSymbols, index % kSymbols);
      for_each_cell(span, [&](int cell) { tables->of_cells[index / kSymbols * kCells + cell] = span; });
    }
    tables->of_symbols[size_t{kContexts} * kSymbols] = kIdleSpan;
    return tables;
  });
}

template <class Real>
const BrickRowLoops<Real>& row_loops(const BrickLoops& loops) {
  if constexpr (sizeof(Real) == sizeof(float)) {
    return loops.floats;
  } else {
    return loops.doubles;
  }
}

// A solid's rows are too short for the hardware prefetcher.
[[gnu::always_inline]] inline void prefetch_next_plane(const BrickGrid& grid, const u8* row, i64 plane_bytes,
                                                       i64 bytes) {
  for (i64 on = 0; grid.is_solid && on < bytes + kLineBytes; on += kLineBytes) prefetch_at(row, plane_bytes + on);
}

// Calls `move(rest, halves)` for each value of a block that has a rest, lane by lane.
template <class Move>
bool for_each_rest(BrickWork& work, int step, const Move& move) {
  const auto map = BrickValues<double>::of(work.head, work.dtype);
  for (int lane = 0; lane < work.brick.height; ++lane) {
    const int end = std::min(step + kBlockSteps, kSkew * lane + work.lengths[lane]);
    for (int at = std::max(step, kSkew * lane); at < end; ++at) {
      const int halves = map.rest_halves(work.integers[lane][at]);
      move(work.rests[lane][at], halves);
      work.front += halves;
    }
    if (work.front > work.back) return false;
  }
  return true;
}

template <class Real>
class BrickEncoder {
 public:
  BrickEncoder(const BrickLoops& loops, const BrickGrid& grid, BrickWork& work, const BrickCodec::Input& input,
               const ErrorBound& bound)
      : loops_(loops),
        grid_(grid),
        work_(work),
        input_(input),
        quantizer_(work.dtype, bound.bound, bound.fill),
        size_(bytes_of_dtype(work.dtype)) {}

  // Leaves the head and the halfwords in the work.
  void encode() {
    BrickHead& head = work_.head = survey().head(work_.dtype, quantizer_);
    const auto map = BrickValues<Real>::of(head, work_.dtype);
    bool has_rests = head.low_halves != 0;
    int count = 0;
    for_each_row(grid_, work_.brick, [&](int lane, int step, i64, int length) {
      const u8* const row = row_at(lane, step);
      prefetch_next_plane(grid_, row, input_.pitches.plane * size_, i64{length} * size_);
      has_rests |= row_loops<Real>(loops_).to_integers(map, quantizer_, row, length, &work_.integers[lane][step]);
      count += length;
    });
    work_.front = work_.halves;
    if (!has_rests && is_constant()) {
      head = BrickHead::of(BrickHead::kConstant);
      head.set_usual(map.restore(work_.integers[0][0], 0, quantizer_.step));
      return;
    }
    if (has_rests) keep_rests(map);
    fit();
    work_.back = work_.halves + std::max(count * size_ - int{sizeof(BrickHead)}, 0) / 2;
    if (work_.back > work_.halves && loops_.encode(work_, has_rests)) return;

    head = BrickHead::of(BrickHead::kRaw);
    for_each_row(grid_, work_.brick, [&](int lane, int step, i64, int length) {
      std::fill_n(&work_.integers[lane][step], length, kOther);
    });
    keep_rests(map);
    work_.front = work_.halves;
    work_.back = std::end(work_.halves);
    for (int step = 0; step < work_.brick.steps() && work_.write_rests(step);) step += kBlockSteps;
  }

 private:
  using Bits = typename Precision<Real>::Integer;

  [[nodiscard]] const u8* row_at(int lane, int step) const {
    const Brick& brick = work_.brick;
    const int plane = (step - kSkew * lane) / brick.width;
    return input_.data +
           size_ * input_.pitches.offset({brick.corner[0] + plane, brick.corner[1] + lane, brick.corner[2]});
  }
  [[nodiscard]] Bits bits_in(const u8* row, i64 column) const {
    return size_ == 2 ? load<u16>(row + 2 * column) : load<Bits>(row + sizeof(Bits) * column);
  }
  // How many values a lane has from that column of a plane's row on.
  [[nodiscard]] int sampled_length(int plane, int lane, int column) const {
    return std::clamp(std::min(work_.lengths[lane] - plane * work_.brick.width, work_.brick.width) - column, 0,
                      kBrickLanes);
  }

  [[nodiscard]] Survey<Real> survey() const {
    Survey<Real> result;
    for (int index = 0; index < SampleRow::kCount; ++index) {
      const SampleRow sample = SampleRow::of(work_.brick, index);
      const int count = sampled_length(sample.plane, sample.row, sample.column);
      if (count == 0) continue;
      const u8* row = row_at(sample.row, sample.plane * work_.brick.width + kSkew * sample.row);
      for (int i = 0; i < count; ++i)
        result.add(bits_in(row, sample.column + i), bits_in(row, sample.column + std::max(i - 1, 0)), work_.dtype,
                   quantizer_);
    }
    return result;
  }

  [[nodiscard]] bool is_constant() const {
    for (int lane = 0; lane < work_.brick.height; ++lane) {
      const int* own = &work_.integers[lane][i64{kSkew} * lane];
      if (std::count(own, own + work_.lengths[lane], work_.integers[0][0]) != work_.lengths[lane]) return false;
    }
    return true;
  }

  void keep_rests(const BrickValues<Real>& map) {
    for_each_row(grid_, work_.brick, [&](int lane, int step, i64, int length) {
      const u8* row = row_at(lane, step);
      for (int i = 0; i < length; ++i) {
        const int integer = work_.integers[lane][step + i];
        if (map.rest_halves(integer) != 0)
          work_.rests[lane][step + i] = map.rest_of(integer, bits_in(row, i), quantizer_);
      }
    });
  }

  void fit() {
    NormalEquations equations{};
    for (int index = 0; index < SampleRow::kCount; ++index) {
      const SampleRow sample = SampleRow::of(work_.brick, index);
      Neighbourhood around;
      for (int row = 0; row < Neighbourhood::kRows; ++row) {
        std::ranges::fill(around.integers[row], kAbsent);
        if (!Neighbourhood::has_row(sample, work_.is_solid, row)) continue;
        const int plane = sample.plane - Neighbourhood::planes_back(row);
        const int lane = sample.row - Neighbourhood::rows_up(row);
        std::copy_n(&work_.integers[lane][plane * work_.brick.width + kSkew * lane + sample.column],
                    sampled_length(plane, lane, sample.column), around.integers[row]);
      }
      loops_.add_samples(around, sample, work_.is_solid, equations);
    }
    for (int tap = 0; tap < BrickHead::kTaps; ++tap) equations.add_ridge(tap);
    for (int pivot = 0; pivot < BrickHead::kTaps; ++pivot) {
      for (int column = pivot + 1; column <= BrickHead::kTaps; ++column) equations.eliminate(pivot, column);
    }
    for (int tap = 0; tap < BrickHead::kTaps; ++tap) work_.head.weights[tap] = equations.weight(tap);
  }

  const BrickLoops& loops_;
  const BrickGrid& grid_;
  BrickWork& work_;
  const BrickCodec::Input& input_;
  Quantizer<Real> quantizer_;
  int size_;
};

template <class Real>
void write_values(const BrickLoops& loops, const BrickGrid& grid, const BrickWork& work, bool has_rests, Real step,
                  const Selection& wanted, u8* y) {
  using Bits = typename Precision<Real>::Integer;
  const auto map = BrickValues<Real>::of(work.head, work.dtype);
  const int64_t size = bytes_of_dtype(work.dtype);
  const auto to_values = row_loops<Real>(loops).to_values;
  const Brick& brick = work.brick;
  const Pitches pitches = grid.pitches();
  const i64 first = pitches.offset(brick.corner) - wanted.first;
  const i64 end = first + (brick.depth - 1) * pitches.plane + (brick.height - 1) * pitches.row + brick.width;
  if (!has_rests && !wanted.is_box() && first >= 0 && end <= wanted.count) {
    for (i64 plane = 0; plane < brick.depth; ++plane) {
      to_values(map, step,
                {&work.integers[0][plane * brick.width], y + (first + plane * pitches.plane) * size, brick.width,
                 brick.height, pitches.row * size, (grid.is_solid ? pitches.plane : pitches.row) * size});
    }
    return;
  }
  for_each_row(grid, brick, [&](int lane, int first_step, i64 index, int length) {
    wanted.for_each_run(index, length, [&](i64 offset, Selection::Run run) {
      const int* integers = &work.integers[lane][first_step + offset];
      u8* const to = y + run.place * size;
      if (!has_rests) return to_values(map, step, {integers, to, static_cast<int>(run.length)});
      for (i64 i = 0; i < run.length; ++i) {
        const Bits rest = map.rest_halves(integers[i]) != 0 ? work.rests[lane][first_step + offset + i] : 0;
        const Bits bits = map.restore(integers[i], rest, step);
        size == 2 ? store<u16>(to + 2 * i, bits) : store(to + sizeof(Bits) * i, bits);
      }
    });
  });
}

}  // namespace

bool BrickWork::write_rests(int step) {
  return for_each_rest(*this, step, [&](const u64& rest, int) { std::memcpy(front, &rest, sizeof(rest)); });
}

bool BrickWork::read_rests(int step) {
  return for_each_rest(*this, step, [&](u64& rest, int count) {
    if (count != 0) rest = load<u64>(reinterpret_cast<const u8*>(front)) & ~u64{0} >> (64 - 16 * count);
  });
}

BrickCodec::BrickCodec(const Job& job, const Header& header, int64_t bricks)
    : variant_(*job.variant),
      grid_(header.grid()),
      dtype_(header.dtype()),
      step_(header.step),
      work_(new BrickWork[std::min<int64_t>(job.threads, bricks)]) {
  symbol_tables();
}

BrickWork& BrickCodec::start(int worker, const Brick& brick) {
  BrickWork& work = work_[worker];
  work.brick = brick;
  work.dtype = dtype_;
  work.is_solid = grid_.is_solid;
  work.tables = &symbol_tables();
  for (int lane = 0; lane < kBrickLanes; ++lane) {
    work.lengths[lane] = grid_.lane_length(brick, lane);
    work.steps_to_row[lane] = brick.steps_to_row(lane);
  }
  return work;
}

int BrickCodec::encode(int worker, const Brick& brick, const Input& input, const ErrorBound& bound, u8* to) {
  BrickWork& work = start(worker, brick);
  for (int lane = 0; lane < kBrickLanes; ++lane) {
    const int first = std::min(kSkew * lane, brick.steps());
    std::fill(work.integers[lane], work.integers[lane] + first, kAbsent);
    std::fill(work.integers[lane] + first + work.lengths[lane], work.integers[lane] + brick.steps(), kAbsent);
  }
  if (dtype_ == F64::kDtype) {
    BrickEncoder<double>(variant_.bricks, grid_, work, input, bound).encode();
  } else {
    BrickEncoder<float>(variant_.bricks, grid_, work, input, bound).encode();
  }
  work.head.is_padded = (work.front - work.halves) % 2;
  *work.front = 0;
  const int halves_bytes = 2 * static_cast<int>(work.front - work.halves + work.head.is_padded);
  std::memcpy(to, &work.head, work.head.bytes());
  std::memcpy(to + work.head.bytes(), work.halves, halves_bytes);
  const int bytes = work.head.bytes() + halves_bytes;
  store(to, variant_.codec.checksum_of(to, bytes, brick.number));
  return bytes;
}

bool BrickCodec::decode(int worker, const Brick& brick, std::span<const u8> bytes, const Selection& wanted, u8* y) {
  BrickWork& work = start(worker, brick);
  BrickHead& head = work.head = {};
  std::memcpy(&head, bytes.data(), std::min(bytes.size(), sizeof(head)));
  const int size = static_cast<int>(bytes.size());
  if (head.checksum != variant_.codec.checksum_of(bytes.data(), size, brick.number) || !head.is_possible(dtype_) ||
      size < head.bytes() + 2 * head.is_padded) {
    return false;
  }
  // The copy lets the loops read past either end before they check.
  work.front = work.halves + kBrickOverrun / 2;
  work.back = work.front + (size - head.bytes()) / 2 - head.is_padded;
  std::memset(work.halves, 0, kBrickOverrun);
  std::memcpy(work.front, bytes.data() + head.bytes(), size - head.bytes());
  std::memset(work.back, 0, kBrickOverrun);

  bool has_rests = head.kind == BrickHead::kRaw;
  if (head.is_coded()) {
    if (!variant_.bricks.decode(work, has_rests)) return false;
  } else {
    for (auto& lane : work.integers) std::fill_n(lane, brick.steps(), has_rests ? kOther : kUsual);
    for (int step = 0; has_rests && step < brick.steps(); step += kBlockSteps) {
      if (!work.read_rests(step)) return false;
    }
  }
  if (work.front != work.back) return false;
  if (dtype_ == F64::kDtype) {
    write_values(variant_.bricks, grid_, work, has_rests, step_, wanted, y);
  } else {
    write_values(variant_.bricks, grid_, work, has_rests, static_cast<float>(step_), wanted, y);
  }
  return true;
}

}  // namespace kernlet::cpu
