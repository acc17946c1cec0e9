// A warp encodes a brick in a slot of the scratch. It predicts forwards, and then runs rANS backwards.
#pragma once

#include "plugins/families/compress/kernels/brick_sample.cuh"
#include "plugins/families/compress/kernels/symbol_tables.cuh"

namespace kernlet::kernels::compress_bricks {

struct WarpShared {
  union {
    // The block's integers are in the second half. Each step moves its own to the first, for the next block.
    int lanes[kWarpSize][kPitch];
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
    const BrickSample<Arch, Real> sample(a_, brick_, input_, shared_.fit);
    const BrickHead head = sample.survey(quantizer_);
    set_head(head);
    input_.set_head(head);
    sample.fit(shared_.head);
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

  // The lane's integers in the block. Those of the block before lie before them.
  [[nodiscard]] __device__ __forceinline__ int* own_steps() const {
    return shared_.lanes[ptx::lane_index()] + kBlockSteps;
  }

  template <bool kIsRaw>
  __device__ __forceinline__ void write_rests(int step) {
    const BrickValues<Real>& map = input_.map();
#pragma unroll 1
    for (int lane = 0; lane < brick_.height; ++lane) {
      const int position = step + ptx::lane_index() - kSkew * lane;
      const int integer = kIsRaw ? (input_.has(lane, position) ? kOther : kAbsent)
                                 : shared_.lanes[lane][kBlockSteps + ptx::lane_index()];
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

  // A lane's raw bits fill halfwords, each of which is reserved at the step where a decoder reads it. This takes the
  // low `width` bits, which are 16 at most.
  __device__ __forceinline__ void write_bits(u32 bits, u32 width) {
    pending_ = __funnelshift_r(pending_, bits, width);
    unused_ -= width;
    const u32 overflowing = __ballot_sync(ptx::kFullMask, unused_ < 16);
    if (unused_ < 16) {
      halves_[reserved_] = static_cast<u16>(pending_ >> unused_);
      reserved_ = end_ + ptx::rank_among(overflowing);
      unused_ += 16;
    }
    end_ += __popc(overflowing);
  }

  // Returns a number's symbol, and writes its raw bits. Those are the low bits of what the folded error has above the
  // octaves' base.
  __device__ __forceinline__ u32 write_residual(int integer, const WarpPredictor::Predictor::Guess& guess,
                                                bool is_number) {
    const u32 folded = ThreadResidual::fold(integer, guess);
    if (!is_uniformly(is_number && (folded > kLastPlain || guess.is_shifted))) return folded;
    const u32 shift = guess.shift;
    const u32 top = folded >> shift;
    u32 octave = ptx::bit_width(max(top, u32{kLastPlain}) - kOctaveBase) - 1;
    u32 width = is_number ? octave + shift : 0;
    u32 bits = folded - (kOctaveBase << shift);
    if (is_uniformly(width > 16)) {
      if (is_number && octave >= compressed::kWhole - kLastPlain) {
        octave = compressed::kWhole - kLastPlain;
        width = 32;
        bits = folded;
      }
      write_bits(bits, min(width, 16U));
      bits >>= 16;
      width -= min(width, 16U);
    }
    write_bits(bits, width);
    return min(top, u32{kLastPlain}) + octave;
  }

  // A symbol is kept with its context, as the offset of its code.
  static constexpr u32 kIdleOffset = kIdleSymbol * sizeof(SymbolCode);

  __device__ __forceinline__ void predict_steadily(WarpPredictor& predictor, u16* symbols, int first) {
    // One multiply-add gives a lane without values the idle symbol.
    const bool is_active = input_.length() > 0;
    u32 scale = is_active ? sizeof(SymbolCode) : 0;
    u32 idle = is_active ? 0 : kIdleOffset;
    ptx::keep_in_register(scale);
    ptx::keep_in_register(idle);
    int* own = own_steps();
    const int* back = own - predictor.steps_back();
#pragma unroll 2
    for (int step = 0; step < kBlockSteps; ++step, ++own, ++back, symbols += kWarpSize) {
      const int integer = *own;
      const auto guess = predictor.guess_steadily(*back);
      own[-kBlockSteps] = integer;
      differences_ |= integer ^ first;
      predictor.learn_steadily(integer);
      const u32 symbol = write_residual(integer, guess, is_active);
      *symbols = (guess.context * kSymbols + symbol) * scale + idle;
    }
  }

  // Returns the lane's lowest integer.
  __device__ __forceinline__ int predict_any(WarpPredictor& predictor, u16* symbols, int first, bool& has_rests) {
    int* own = own_steps();
    const int* back = own - predictor.steps_back();
    int lowest = 0;
#pragma unroll 1
    for (int step = 0; step < kBlockSteps; ++step, ++own, ++back, symbols += kWarpSize) {
      const int integer = *own;
      const auto guess = predictor.guess(*back);
      own[-kBlockSteps] = integer;
      if (integer != kAbsent) differences_ |= integer ^ first;
      has_rests |= integer == kOther;
      lowest = min(lowest, integer);
      predictor.learn(integer);
      const bool is_number = integer > kAbsent;
      const u32 of_number = write_residual(integer, guess, is_number);
      const u32 symbol = is_number ? of_number : kUsualSymbol - (integer & 1);
      *symbols = integer != kAbsent ? (guess.context * kSymbols + symbol) * sizeof(SymbolCode) : kIdleOffset;
    }
    return lowest;
  }

  // Writes the raw bits and the rests, and keeps the symbols. Returns whether all integers are `first`, with no rests.
  __device__ __forceinline__ bool predict(int first) {
    WarpPredictor predictor(shared_.head, brick_, is_uniformly(a_.grid.is_solid), input_.length());
    __syncwarp();
#pragma unroll 4
    for (int step = 0; step < kBlockSteps; ++step) own_steps()[step - kBlockSteps] = kAbsent;
    int lowest = kAbsent;
#pragma unroll 1
    for (int block = 0; block < brick_.steps(); block += kBlockSteps) {
      stop_at_room();
      const bool may_be_steady = predictor.may_be_steady(block, lowest);
      __syncwarp();
      const bool is_steady = input_.load_block(block, may_be_steady, shared_.lanes[0] + kBlockSteps);
      __syncwarp();
      u16* const symbols = symbols_ + block * kWarpSize;
      bool has_rests = input_.map().low_bits != 0;
      if (is_steady) {
        predict_steadily(predictor, symbols, first);
        lowest = 0;
      } else {
        lowest = predict_any(predictor, symbols, first, has_rests);
      }
      if (is_uniformly(has_rests)) write_rests<false>(block);
    }
    halves_[reserved_] = static_cast<u16>(pending_ >> unused_);
    return !is_uniformly((input_.length() > 0 && differences_ != 0) || input_.map().low_bits != 0 || first == kOther);
  }

  __device__ __forceinline__ void spill(u32& state, bool must) {
    const u32 spilling = __ballot_sync(ptx::kFullMask, must);
    u16* const to = halves_ + (end_ + ptx::rank_among(spilling));
    if (must) *to = static_cast<u16>(state);
    state = must ? state >> 16 : state;
    end_ += __popc(spilling);
  }

  // A lane reads back the symbols that it wrote itself, a few steps ahead of their use.
  __device__ __forceinline__ void run_rans(const SymbolCode* codes) {
    constexpr int kInFlight = 8;
    constexpr int kStepsAhead = 64;
    const u16* symbols = symbols_ + (brick_.steps() - kInFlight) * kWarpSize;
    u32 state = kSlots;
    u32 offsets[kInFlight];
    const auto load_offsets = [&] {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        offsets[i] = symbols[i * kWarpSize];
        ptx::keep_in_register(offsets[i]);  // Otherwise each use clears the high half again.
      }
    };
    load_offsets();
#pragma unroll 1
    for (int first = brick_.steps() - kInFlight; first >= 0; first -= kInFlight) {
      if (is_uniformly(end_ > room_)) return;
      SymbolCode own[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        own[i] = *reinterpret_cast<const SymbolCode*>(reinterpret_cast<const u8*>(codes) + offsets[i]);
      if (first > 0) symbols -= kInFlight * kWarpSize;
      load_offsets();
      if (first > kStepsAhead)
        ptx::prefetch_l2(symbols - kStepsAhead * kWarpSize + ptx::lane_index() * (kInFlight - 1));
      issue_loads();
#pragma unroll
      for (int i = kInFlight - 1; i >= 0; --i) {
        spill(state, state >> 16 >= own[i].frequency());
        state = own[i].put(state);
      }
    }
    spill(state, state > 0xFFFF);
    spill(state, input_.length() > 0);
  }

  const BrickArguments& a_;
  const Quantizer<Real>& quantizer_;
  const Brick& brick_;
  WarpShared& shared_;
  BrickInput<Arch, Real> input_;
  u16* symbols_;
  // The brick's halfwords, from its head on. They must end within the room.
  u16* halves_;
  u32 end_;
  u32 room_;
  // The lane's raw bits that wait for their halfword, above the unused ones. The first halfword is empty, and lands in
  // the head's place.
  u32 pending_ = 0;
  u32 unused_ = 16;
  u32 reserved_ = 0;
  u32 differences_ = 0;  // Not 0 once an integer has differed from the brick's first.
};

}  // namespace kernlet::kernels::compress_bricks
