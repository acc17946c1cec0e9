// A warp encodes a brick in a slot of the scratch. It predicts forwards, and then runs rANS backwards.
#pragma once

#include "plugins/families/compress/kernels/brick_input.cuh"

namespace kernlet::kernels::compress_bricks {

constexpr int kIdleSymbol = kContexts * kSymbols;

// What rANS needs to put a symbol. It divides by a product with the frequency's reciprocal, which is exact for states
// below 2^31. With a frequency of 1 the quotient is 1 too small, and the bias makes up for that.
struct alignas(8) SymbolCode {
  u32 reciprocal;
  u32 fields;  // The shift after the product in 5 bits, the bias in 14, and the frequency in 13.

  static __device__ __forceinline__ SymbolCode of(u32 span) {
    const u32 frequency = ThreadRans::frequency_of(span);
    const u32 start = span & (kSlots - 1);
    if (frequency == 1) return {~0U, 1 << 19 | (start + kSlots - 1) << 5};
    const int shift = ptx::bit_width(frequency - 1) - 1;
    return {static_cast<u32>(divide_up<u64>(u64{1} << (32 + shift), frequency)), frequency << 19 | start << 5 | shift};
  }

  [[nodiscard]] __device__ __forceinline__ u32 frequency() const { return fields >> 19; }
  [[nodiscard]] __device__ __forceinline__ u32 put(u32 state) const {
    const u32 quotient = __funnelshift_r(__umulhi(state, reciprocal), 0, fields);
    return state + (fields >> 5 & 0x3FFF) + quotient * (kSlots - frequency());
  }
};

struct WarpShared {
  union {
    // The block's integers are in the second half. Each step moves its own to the first, for the next block.
    int steps[2 * kBlockSteps][kWarpSize + 1];
    FitShared fit;
  };
  BrickHead head;
};

template <class Arch, class Real>
class BrickEncoder {
 public:
  using Bits = typename Precision<Real>::Integer;

  __device__ __forceinline__ BrickEncoder(const BrickArguments& a, const Quantizer<Real>& quantizer, const Brick& brick,
                                          WarpShared& shared, u16* symbols, u32* words)
      : a_(a),
        quantizer_(quantizer),
        brick_(brick),
        shared_(shared),
        input_(a, quantizer, brick),
        symbols_(symbols + ptx::lane_index()),
        halves_(reinterpret_cast<u16*>(words)) {}

  // Leaves the brick in the words but for its checksum, and returns its size.
  __device__ __forceinline__ int encode(const SymbolCode* codes) {
    const int lane = ptx::lane_index();
    const u32 raw_halves = ptx::redux_add<Arch>(input_.length()) * bytes_of_dtype(a_.dtype) / 2;
    set_head(input_.survey());
    input_.fit(shared_.fit, shared_.head);
    room_ = max(raw_halves, end_);
    const int first = input_.map().integer_of(input_.bits_at(0, 0), quantizer_);
    if (predict(first)) {
      set_short_head(BrickHead::kConstant, input_.map().restore(first, 0, quantizer_.step));
    } else if (run_rans(codes); is_uniformly(end_ > room_)) {
      set_short_head(BrickHead::kRaw, 0);
      room_ = end_ + raw_halves;
#pragma unroll 1
      for (int step = 0; step < brick_.steps(); step += kBlockSteps) write_rests<true>(step);
    }
    __syncwarp();
    if (lane == 0) {
      shared_.head.is_padded = end_ % 2;
      halves_[end_] = 0;
    }
    __syncwarp();
    if (4 * lane < shared_.head.bytes())
      reinterpret_cast<u32*>(halves_)[lane] = reinterpret_cast<const u32*>(&shared_.head)[lane];
    __syncwarp();
    return static_cast<int>(end_ + 1) / 2 * 4;
  }

 private:
  __device__ __forceinline__ void set_head(const BrickHead& head) {
    __syncwarp();
    if (ptx::lane_index() == 0) shared_.head = head;
    __syncwarp();
    end_ = uniform(head.bytes() / 2);
  }

  __device__ __forceinline__ void set_short_head(BrickHead::Kind kind, Bits usual) {
    BrickHead head = BrickHead::of(kind);
    head.set_usual(usual);
    set_head(head);
  }

  // A brick that has passed its room stays just past it, so that a block of steps overruns by kBrickSlack at most.
  __device__ __forceinline__ void stop_at_room() { end_ = min(end_, room_ + 1); }

  struct Integers {
    int own;
    int back;
  };

  [[nodiscard]] __device__ __forceinline__ Integers integers_of(int step) const {
    const int lane = ptx::lane_index();
    return {shared_.steps[kBlockSteps + step][lane], shared_.steps[max(kBlockSteps - brick_.width, 0) + step][lane]};
  }
  __device__ __forceinline__ void retire(int step, int integer) const {
    shared_.steps[step][ptx::lane_index()] = integer;
  }

  // This thread's integers in the block, one for each lane.
  [[nodiscard]] __device__ __forceinline__ int* across_lanes() const {
    return shared_.steps[kBlockSteps + ptx::lane_index()];
  }

  template <bool kIsRaw>
  __device__ __forceinline__ void write_rests(int step) {
    const BrickValues<Real>& map = input_.map();
#pragma unroll 1
    for (int lane = 0; lane < brick_.height; ++lane) {
      const int position = step + ptx::lane_index() - kSkew * lane;
      const int integer = kIsRaw ? (input_.has(lane, position) ? kOther : kAbsent) : across_lanes()[lane];
      const int own = map.rest_halves(integer);
      if (!is_uniformly(own != 0)) continue;
      stop_at_room();
      int all;
      u16* const to = halves_ + end_ + halves_before(own, all);
      end_ += all;
      const Bits rest = own != 0 ? map.rest_of(integer, input_.bits_at(lane, position), quantizer_) : 0;
#pragma unroll 1
      for (int i = 0; i < own; ++i) to[i] = static_cast<u16>(rest >> 16 * i);
    }
  }

  // A lane's raw bits fill halfwords, each of which is reserved at the step where a decoder reads it.
  __device__ __forceinline__ void write_bits(u32 bits, u32 width) {
    const u32 overflowing = __ballot_sync(ptx::kFullMask, filled_ + width > 16);
    pending_ |= bits << filled_;
    filled_ += width;
    if (filled_ > 16) {
      halves_[reserved_] = static_cast<u16>(pending_);
      reserved_ = end_ + ptx::rank_among(overflowing);
      pending_ >>= 16;
      filled_ -= 16;
    }
    end_ += __popc(overflowing);
  }

  // A symbol is kept with its context, as the offset of its code.
  static __device__ __forceinline__ u16 kept_symbol(bool is_active, u32 context, u32 symbol) {
    return (is_active ? context * kSymbols + symbol : kIdleSymbol) * sizeof(SymbolCode);
  }

  // Encodes a block's steps until one has a wide residual, and returns how many it has done.
  __device__ __forceinline__ int predict_steadily(WarpPredictor& predictor, u16* symbols, int first) {
    const bool is_active = input_.length() > 0;
#pragma unroll 4
    for (int step = 0; step < kBlockSteps; ++step, symbols += kWarpSize) {
      const auto [integer, back] = integers_of(step);
      const auto guess = predictor.guess_steadily(back);
      const u32 folded = ThreadResidual::fold(integer, guess);
      u32 symbol = folded;
      if (is_uniformly(is_active & ((folded > kLastPlain) | (guess.shift != 0)))) {
        symbol = ThreadResidual::symbol_of(folded, guess);
        const u32 width = is_active ? ThreadResidual::width_below_whole(symbol, guess) : 0;
        if (is_uniformly(width > 16)) return step;
        write_bits(is_active ? folded - ThreadResidual::least_below_whole(symbol, guess) : 0, width);
      }
      *symbols = kept_symbol(is_active, guess.context, symbol);
      retire(step, integer);
      differences_ |= integer ^ first;
      predictor.learn_steadily(integer);
    }
    return kBlockSteps;
  }

  __device__ __forceinline__ int predict_step(WarpPredictor& predictor, u16* symbols, int step) {
    const auto [integer, back] = integers_of(step);
    const auto guess = predictor.guess(back);
    const ThreadResidual residual = ThreadResidual::of(integer, guess);
    predictor.learn(integer);
    symbols[step * kWarpSize] = kept_symbol(integer != kAbsent, guess.context, residual.symbol);
    retire(step, integer);
#pragma unroll
    for (u32 done = 0; done < 32; done += 16) {
      if (!is_uniformly(residual.width > done)) break;
      write_bits(residual.bits >> done & 0xFFFF, residual.width_from(done));
    }
    return integer;
  }

  // Writes the raw bits and the rests, and keeps the symbols. Returns whether all integers are `first`, with no rests.
  __device__ __forceinline__ bool predict(int first) {
    WarpPredictor predictor(shared_.head, brick_, is_uniformly(a_.grid.is_solid), input_.length());
    __syncwarp();
#pragma unroll 4
    for (int step = 0; step < kBlockSteps; ++step) retire(step, kAbsent);
    int lowest = kAbsent;
#pragma unroll 1
    for (int block = 0; block < brick_.steps(); block += kBlockSteps) {
      stop_at_room();
      const bool may_be_steady = predictor.may_be_steady(block, lowest);
      __syncwarp();
      const bool has_only_numbers = input_.load_block(block, may_be_steady, across_lanes());
      __syncwarp();
      u16* const symbols = symbols_ + block * kWarpSize;
      int step = may_be_steady && has_only_numbers ? predict_steadily(predictor, symbols, first) : 0;
      bool has_rests = input_.map().low_bits != 0;
      lowest = 0;
#pragma unroll 1
      for (; step < kBlockSteps; ++step) {
        const int integer = predict_step(predictor, symbols, step);
        has_rests |= integer == kOther;
        lowest = min(lowest, integer);
        if (integer != kAbsent) differences_ |= integer ^ first;
      }
      if (is_uniformly(has_rests)) write_rests<false>(block);
    }
    halves_[reserved_] = static_cast<u16>(pending_);
    return !is_uniformly((input_.length() > 0 && differences_ != 0) || input_.map().low_bits != 0 || first == kOther);
  }

  __device__ __forceinline__ void spill(u32& state, bool must) {
    const u32 spilling = __ballot_sync(ptx::kFullMask, must);
    u16* const to = halves_ + (end_ + ptx::rank_among(spilling));
    if (must) *to = static_cast<u16>(state);
    state = must ? state >> 16 : state;
    end_ += __popc(spilling);
  }

  // A lane reads back the symbols that it wrote itself.
  __device__ __forceinline__ void run_rans(const SymbolCode* codes) {
    constexpr int kInFlight = 16;
    const int lane = ptx::lane_index();
    u32 state = kSlots;
#pragma unroll 1
    for (int first = brick_.steps() - kInFlight; first >= 0; first -= kInFlight) {
      if (is_uniformly(end_ > room_)) return;
      const u16* const symbols = symbols_ + first * kWarpSize;
      u32 offsets[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) offsets[i] = symbols[i * kWarpSize];
      if (first >= 4 * kInFlight && lane < kInFlight / 2)
        ptx::prefetch_l2(symbols + (2 * lane - 4 * kInFlight) * kWarpSize);
#pragma unroll
      for (int i = kInFlight - 1; i >= 0; --i) {
        const auto code = *reinterpret_cast<const SymbolCode*>(reinterpret_cast<const u8*>(codes) + offsets[i]);
        spill(state, state >> 16 >= code.frequency());
        state = code.put(state);
      }
    }
    spill(state, state > 0xFFFF);
    spill(state, input_.length() > 0);
  }

  const BrickArguments& a_;
  const Quantizer<Real>& quantizer_;
  const Brick& brick_;
  WarpShared& shared_;
  BrickInput<Real> input_;
  u16* symbols_;
  // The brick's halfwords, from its head on. They must end within the room.
  u16* halves_;
  u32 end_;
  u32 room_;
  // The lane's raw bits that wait for their halfword. The first is empty, and lands in the head's place.
  u32 pending_ = 0;
  u32 filled_ = 16;
  u32 reserved_ = 0;
  u32 differences_ = 0;  // Not 0 once an integer has differed from the brick's first.
};

}  // namespace kernlet::kernels::compress_bricks
