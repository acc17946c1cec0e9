// A warp decodes a brick. Whatever the brick holds, only its own halfwords are read.
#pragma once

#include "core/formats/poison.hpp"
#include "plugins/families/compress/kernels/symbol_tables.cuh"

namespace kernlet::kernels {

using compressed::ContextTable, compressed::SymbolTables;

// The integers of the last block of steps, with the last step first.
struct DecoderRing {
  static constexpr int kPitch = kWarpSize + 1;
  static constexpr int kFirstStep = (compressed::kBlockSteps - 1) * kPitch;

  int integers[compressed::kBlockSteps * kPitch];
  compressed::BrickHead head;

  __device__ __forceinline__ int& at(int step, int lane) { return integers[kFirstStep - step * kPitch + lane]; }
  __device__ __forceinline__ void fill(int integer) {
#pragma unroll 4
    for (int step = 0; step < compressed::kBlockSteps; ++step) at(step, ptx::lane_index()) = integer;
  }
};

// Where the values go. Without a box, the places of a brick are those of the output, and only their range is checked.
struct BrickOutput {
  void* y;
  compressed::Pitches pitches;
  u64 count;
  const compressed::Selection* box;
};

template <class Arch>
class BrickDecoder {
 public:
  __device__ __forceinline__ BrickDecoder(const compressed::BrickGrid& grid, const compressed::Brick& brick,
                                          const BrickOutput& output, int dtype, double step, DecoderRing& ring)
      : brick_(brick),
        output_(output),
        places_(brick, output.pitches),
        ring_(ring),
        step_(step),
        dtype_(dtype),
        length_(grid.lane_length(brick, ptx::lane_index())),
        is_solid_(is_uniformly(grid.is_solid)),
        is_inside_(
            !is_uniformly(!places_.is_compact(brick) || (ptx::lane_index() < brick.height && !is_lane_inside()))) {}

  // Returns false if the brick is damaged, and may then have written anything to its outputs.
  __device__ __forceinline__ bool decode(const u32* words, int bytes, const SymbolTables& tables) {
    using compressed::BrickHead;
    const int lane = ptx::lane_index();
    __syncwarp();
    if (4 * lane < sizeof(BrickHead)) reinterpret_cast<u32*>(&ring_.head)[lane] = 4 * lane < bytes ? words[lane] : 0;
    __syncwarp();
    const BrickHead& head = ring_.head;
    const u32 checksum = checksum_of_brick<Arch>(words, bytes / 4, brick_.number, [](int, u32) {});
    if (is_uniformly(checksum != head.checksum || !head.is_possible(dtype_) ||
                     bytes < head.bytes() + 2 * head.is_padded))
      return false;
    halves_ = reinterpret_cast<const u16*>(words);
    last_ = bytes / 2 - 1;
    front_ = head.bytes() / 2;
    back_ = bytes / 2 - head.is_padded;
    if (is_uniformly(head.is_coded())) return predict(tables) && is_uniformly(front_ == back_);
    ring_.fill(head.kind == BrickHead::kRaw ? compressed::kOther : compressed::kUsual);
#pragma unroll 1
    for (int block = 0; block < brick_.steps(); block += compressed::kBlockSteps)
      store_block(block, head.kind == BrickHead::kRaw, false);
    return is_uniformly(front_ == back_);
  }

  __device__ __forceinline__ void poison() const {
    __syncwarp();
#pragma unroll 1
    for (int lane = 0; lane < brick_.height; ++lane) {
      const int length = __shfl_sync(ptx::kFullMask, length_, lane);
#pragma unroll 1
      for (int position = ptx::lane_index(); position < length; position += kWarpSize) {
        if (const u64 place = place_of(lane, position); place < output_.count)
          store_poison(output_.y, dtype_, static_cast<i64>(place));
      }
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ bool is_lane_inside() const {
    return length_ == brick_.depth * brick_.width && places_.offset(0, 0) >= 0 &&
           places_.offset(ptx::lane_index(), length_ - 1) < static_cast<i64>(output_.count);
  }

  [[nodiscard]] __device__ __forceinline__ u32 half_at(int place) const {
    __builtin_assume(__isGlobal(halves_) != 0);
    return halves_[min(static_cast<u32>(place), last_)];
  }
  [[nodiscard]] __device__ __forceinline__ u64 place_of(int lane, int position, bool is_present = true) const {
    const i64 offset = places_.offset(lane, position);
    return !is_present ? -1 : (output_.box != nullptr ? output_.box->run_at(offset, 1).place : offset);
  }

  __device__ __forceinline__ void load_window() { back_window_ = half_at(back_ - kWarpSize + ptx::lane_index()); }

  __device__ __forceinline__ void refill() {
    const bool is_low = state_ < compressed::kSlots;
    const u32 refilling = __ballot_sync(ptx::kFullMask, is_low);
    back_ -= __popc(refilling);
    const u32 half = __shfl_sync(ptx::kFullMask, back_window_, ptx::rank_among(refilling) - __popc(refilling));
    if (is_low) state_ = __byte_perm(state_, half, 0x1054);
    load_window();
  }

  // Up to 16 bits for each lane.
  __device__ __forceinline__ u32 read_bits(u32 width) {
    const u32 lacking = __ballot_sync(ptx::kFullMask, held_ < width);
    if (held_ < width) {
      buffer_ |= half_at(front_ + ptx::rank_among(lacking)) << held_;
      held_ += 16;
    }
    front_ += __popc(lacking);
    const u32 all = buffer_;
    buffer_ >>= width;
    held_ -= width;
    return all - (buffer_ << width);
  }

  [[nodiscard]] __device__ __forceinline__ u32 back() const {
    return *reinterpret_cast<const u32*>(reinterpret_cast<const u8*>(ring_.integers) + back_step_);
  }

  // Keeps a step's integer, and moves on. Below 0 the unsigned offset is huge, so the minimum wraps it.
  __device__ __forceinline__ int keep(int step, u32 integer) {
    back_step_ = min(back_step_ - 4 * DecoderRing::kPitch, first_step_);
    return ring_.at(step, ptx::lane_index()) = static_cast<int>(integer);
  }

  __device__ __forceinline__ void take(const ContextTable& table, u32 symbol, bool is_active) {
    const u32 taken = state_ + state_ / compressed::kSlots * table.missing_slots[symbol] - table.starts[symbol];
    if (is_active) state_ = taken;
    refill();
  }

  // Decodes a block's steps until one has an exception or a wide residual, and returns how many it has done.
  __device__ __forceinline__ int decode_steadily(WarpPredictor& predictor, const SymbolTables& tables) {
    using namespace compressed;
    const bool is_active = length_ > 0;
#pragma unroll 4
    for (int step = 0; step < kBlockSteps; ++step) {
      auto guess = predictor.guess_steadily(back());
      ptx::keep_in_register(guess.flip);  // Otherwise the rounding is repeated after the branch.
      const ContextTable& table = tables.contexts[guess.context];
      const u32 symbol = table.symbols[ThreadRans::cell_of(state_)];
      u32 folded = symbol;
      if (is_uniformly(symbol > kLastPlain || guess.is_shifted)) {
        const u32 width = is_active ? ThreadResidual::width_below_whole(symbol, guess) : 0;
        if (is_uniformly(width > 16)) return step;
        folded = (tables.least[symbol] << guess.shift) + read_bits(width);
      }
      take(table, symbol, is_active);
      predictor.learn_steadily(keep(step, ThreadResidual::unfold(folded, guess)));
    }
    return kBlockSteps;
  }

  __device__ __forceinline__ int decode_step(WarpPredictor& predictor, const SymbolTables& tables, int step,
                                             bool is_active) {
    using namespace compressed;
    const auto guess = predictor.guess(back());
    const ContextTable& table = tables.contexts[guess.context];
    const u32 symbol = table.symbols[ThreadRans::cell_of(state_)];
    const bool is_number = is_active && symbol <= compressed::kWhole;
    u32 folded = symbol;
    if (is_uniformly(is_number && (symbol > kLastPlain || guess.is_shifted))) {
      const u32 width = is_number ? ThreadResidual::width_below_whole(symbol, guess) : 0;
      folded = tables.least[symbol] << guess.shift;
      if (is_uniformly(width > 16)) {
        const ThreadResidual wide = ThreadResidual::with_symbol(is_number ? symbol : u32{kUsualSymbol}, guess);
        folded = wide.least(guess) + read_bits(wide.width_from(0));
        folded += read_bits(wide.width_from(16)) << 16;
      } else {
        folded += read_bits(width);
      }
    }
    take(table, symbol, is_active);
    const u32 own = is_number ? ThreadResidual::unfold(folded, guess) : ThreadResidual::exception_of(symbol);
    const int integer = keep(step, is_active ? own : static_cast<u32>(kAbsent));
    predictor.learn(integer);
    return integer;
  }

  __device__ __forceinline__ bool predict(const SymbolTables& tables) {
    using namespace compressed;
    const int lane = ptx::lane_index();
    WarpPredictor predictor(ring_.head, brick_, is_solid_, length_);
    ring_.fill(kAbsent);
    first_step_ = 4 * (DecoderRing::kFirstStep + lane);
    ptx::keep_in_register(first_step_);
    back_step_ = first_step_ - 4 * DecoderRing::kPitch * (kBlockSteps - predictor.steps_back());
    state_ = length_ > 0 ? 0 : kSlots;
    load_window();
    refill();
    refill();
    int lowest = kAbsent;
#pragma unroll 1
    for (int block = 0; block < brick_.steps(); block += kBlockSteps) {
      if (lane < 8)
        ptx::prefetch_l1(
            halves_ +
            min(static_cast<u32>(lane < 4 ? front_ + 64 * lane + 64 : max(back_ - 64 * (lane - 3), 0)), last_));
      int step = predictor.may_be_steady(block, lowest) ? decode_steadily(predictor, tables) : 0;
      lowest = 0;
      const bool is_whole = step == kBlockSteps;
      bool has_rests = ring_.head.low_halves != 0;
#pragma unroll 1
      for (; step < kBlockSteps; ++step) {
        const u32 position = block + step - kSkew * lane;
        const int integer = decode_step(predictor, tables, step, position < static_cast<u32>(length_));
        has_rests |= integer == kOther;
        lowest = min(lowest, integer);
      }
      store_block(block, is_uniformly(has_rests), is_whole);
    }
    return !is_uniformly(state_ != kSlots);
  }

  // `is_whole`: each lane that has any values has a number at every step.
  __device__ __forceinline__ void store_block(int block, bool has_rests, bool is_whole) {
    __syncwarp();
    const bool is_plain = is_uniformly(!has_rests && is_inside_ && ring_.head.kind != compressed::BrickHead::kExact &&
                                       output_.box == nullptr);
    if (dtype_ == F64::kDtype) {
      is_plain ? store_plain_block<double, false>(block) : store_any_block<double>(block);
    } else if (is_plain && dtype_ == F32::kDtype) {
      is_whole ? store_plain_block<float, true>(block) : store_plain_block<float, false>(block);
    } else {
      store_any_block<float>(block);
    }
    __syncwarp();
  }

  // For f32 or f64 in steps, with no rests and no box, inside the output. kIsWhole: every step has a number.
  template <class Real, bool kIsWhole>
  __device__ __forceinline__ void store_plain_block(int block) const {
    using Bits = typename Precision<Real>::Integer;
    const auto usual = static_cast<Bits>(ring_.head.usual_bits());
    const auto step = static_cast<Real>(step_);
    const u32 length = brick_.depth * brick_.width;
    Bits* const y = static_cast<Bits*>(output_.y);
    __builtin_assume(__isGlobal(y) != 0);
    BrickPlaces::Walk<Bits, u32> walk(places_, y, block);
#pragma unroll 8
    for (int lane = 0; lane < brick_.height; ++lane, walk.next_lane()) {
      const int integer = ring_.at(ptx::lane_index(), lane);
      const Bits number = bits_of(compressed::Quantizer<Real>::restore(static_cast<Bits>(i64{integer}), step));
      if constexpr (kIsWhole) {
        *walk.address() = number;
      } else {
        ptx::st_global_if(walk.address(), integer == compressed::kUsual ? usual : number, walk.position() < length);
      }
    }
  }

  template <class Real>
  __device__ __forceinline__ void store_any_block(int block) {
    using Bits = typename Precision<Real>::Integer;
    const auto map = compressed::BrickValues<Real>::of(ring_.head, dtype_);
#pragma unroll 1
    for (int lane = 0; lane < brick_.height; ++lane) {
      const int position = block + ptx::lane_index() - compressed::kSkew * lane;
      const bool is_present = static_cast<u32>(position) < static_cast<u32>(__shfl_sync(ptx::kFullMask, length_, lane));
      const int integer = ring_.at(ptx::lane_index(), lane);
      Bits rest = 0;
      if (const int own = is_present ? map.rest_halves(integer) : 0; is_uniformly(own != 0)) {
        int all;
        const int first = front_ + halves_before(own, all);
        front_ += all;
#pragma unroll
        for (int i = 0; i < int{sizeof(Bits)} / 2; ++i)
          rest |= i < own ? static_cast<Bits>(half_at(first + i)) << 16 * i : 0;
      }
      const u64 place = place_of(lane, is_present ? position : 0, is_present);
      const Bits bits = map.restore(integer, rest, static_cast<Real>(step_));
      if (place < output_.count && bytes_of_dtype(dtype_) == 2)
        static_cast<u16*>(output_.y)[place] = static_cast<u16>(bits);
      if (place < output_.count && bytes_of_dtype(dtype_) != 2) static_cast<Bits*>(output_.y)[place] = bits;
      __syncwarp();
    }
  }

  const compressed::Brick& brick_;
  const BrickOutput& output_;
  BrickPlaces places_;
  DecoderRing& ring_;
  double step_;
  int dtype_;
  int length_;
  bool is_solid_;
  bool is_inside_;  // It is compact and has all of its values, and all are wanted.
  // The brick's halfwords. The raw bits and the rests go up from the front, and rANS goes down from the back.
  const u16* halves_;
  u32 last_;
  int front_;
  int back_;
  u32 state_;
  u32 back_window_;  // The lanes hold the 32 halfwords below `back_`, so that a refill waits for no load.
  // The byte offsets of the lane's integers in the ring: at a block's first step, and the predictor's steps back.
  u32 first_step_;
  u32 back_step_;
  u32 buffer_ = 0;  // The lane's raw bits at hand, and their number.
  u32 held_ = 0;
};

}  // namespace kernlet::kernels
