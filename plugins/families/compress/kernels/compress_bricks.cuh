// The high level's encoder. Each warp draws bricks from a counter. It fits the weights, predicts forwards and runs rANS
// backwards, in a slot of the scratch. Then it finds the brick's offset by the look-back, and copies it there.
#pragma once

#include "plugins/families/compress/kernels/brick_warp.cuh"
#include "plugins/families/compress/kernels/look_back.cuh"

namespace kernlet::kernels::compress_bricks {

using Arguments = BrickArguments;
using namespace compressed;

constexpr int kRingSteps = 2 * kBlockSteps;
constexpr int kHeadHalves = sizeof(BrickHead) / 2;
constexpr int kIdleSymbol = kContexts * kSymbols;

struct WarpShared {
  union {
    int ring[kRingSteps][kWarpSize + 1];
    struct {
      Neighbourhood around;
      NormalEquations equations;
      alignas(16) float features[BrickHead::kTaps + 1][kWarpSize + 4];
    } fit;
  };
  BrickHead head;
};

template <class Arch, class Real>
class BrickEncoder {
 public:
  using Bits = typename Precision<Real>::Integer;

  __device__ __forceinline__ BrickEncoder(const Arguments& a, const Quantizer<Real>& quantizer, const Brick& brick,
                                          WarpShared& shared, u8* slot)
      : a_(a),
        quantizer_(quantizer),
        brick_(brick),
        shared_(shared),
        places_(brick, a.pitches),
        length_(a.grid.lane_length(brick, ptx::lane_index())),
        symbols_(reinterpret_cast<u16*>(slot)),
        words_(reinterpret_cast<u32*>(slot + a.symbol_bytes)) {}

  // Leaves the brick in `words()` but for its checksum, and returns its size.
  __device__ __forceinline__ int encode(const u32* spans) {
    const int raw_bytes = ptx::redux_add<Arch>(length_) * bytes_of_dtype(a_.dtype);
    survey();
    fit();
    halves_ = reinterpret_cast<u16*>(words_) + kHeadHalves;
    room_ = (raw_bytes - int{sizeof(BrickHead)}) / 2;
    const int first = integer_at(0, 0);
    if (predict(first)) {
      const Bits constant = map_.restore(first, 0, quantizer_.step);
      set_head(BrickHead::kConstant, constant);
    } else if (is_uniformly(room_ > 0 && count_ <= room_)) {
      run_rans(spans);
    }
    if (is_uniformly(shared_.head.kind != BrickHead::kConstant && (room_ <= 0 || count_ > room_))) {
      set_head(BrickHead::kRaw, 0);
      room_ = raw_bytes / 2;
#pragma unroll 1
      for (int step = 0; step < brick_.steps(); step += kBlockSteps) write_rests<true>(step);
    }
    const int head_bytes = shared_.head.bytes();
    __syncwarp();
    if (ptx::lane_index() == 0) {
      shared_.head.is_padded = count_ % 2;
      if (count_ % 2 != 0) halves_[count_] = 0;
    }
    __syncwarp();
    if (4 * ptx::lane_index() < head_bytes)
      words_[ptx::lane_index()] = reinterpret_cast<const u32*>(&shared_.head)[ptx::lane_index()];
    __syncwarp();
    return head_bytes + (count_ + 1) / 2 * 4;
  }

  [[nodiscard]] __device__ __forceinline__ const u32* words() const { return words_; }

 private:
  [[nodiscard]] __device__ __forceinline__ Bits bits_at(int lane, int position) const {
    const i64 offset = places_.offset(lane, position);
    if (sizeof(Real) == 4 && a_.dtype != F32::kDtype) return static_cast<const u16*>(a_.array.x)[offset];
    return static_cast<const Bits*>(a_.array.x)[offset];
  }
  [[nodiscard]] __device__ __forceinline__ int integer_at(int lane, int position) const {
    return map_.integer_of(bits_at(lane, position), quantizer_);
  }
  [[nodiscard]] __device__ __forceinline__ bool has(int lane, int position) const {
    return static_cast<u32>(position) < static_cast<u32>(__shfl_sync(ptx::kFullMask, length_, lane));
  }

  // This thread's position in a row of a sample, or -1.
  [[nodiscard]] __device__ __forceinline__ int sampled(int plane, int lane, int column) const {
    const int position = plane * brick_.width + column + ptx::lane_index();
    return has(lane, position) && column + ptx::lane_index() < brick_.width ? position : -1;
  }

  __device__ __forceinline__ void set_head(BrickHead::Kind kind, Bits usual) {
    __syncwarp();
    if (ptx::lane_index() == 0) {
      shared_.head = BrickHead::of(kind);
      shared_.head.set_usual(usual);
    }
    __syncwarp();
    halves_ = reinterpret_cast<u16*>(words_) + BrickHead::kShortBytes / 2;
    count_ = 0;
  }

  __device__ __forceinline__ void survey() {
    Survey<Real> own;
#pragma unroll 4
    for (int index = 0; index < SampleRow::kCount; ++index) {
      const SampleRow sample = SampleRow::of(brick_, index);
      const int position = sampled(sample.plane, sample.row, sample.column);
      const Bits bits = bits_at(position < 0 ? 0 : sample.row, max(position, 0));
      const Bits before = __shfl_up_sync(ptx::kFullMask, bits, 1);
      if (position >= 0) own.add(bits, before, a_.dtype, quantizer_);
    }
#pragma unroll 1
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      own.largest_steps = max(own.largest_steps, __shfl_xor_sync(ptx::kFullMask, own.largest_steps, distance));
      own.usual_key = max(own.usual_key, __shfl_xor_sync(ptx::kFullMask, own.usual_key, distance));
      own.misfits += __shfl_xor_sync(ptx::kFullMask, own.misfits, distance);
    }
    const BrickHead head = own.head(a_.dtype, quantizer_);
    map_ = BrickValues<Real>::of(head, a_.dtype);
    __syncwarp();
    if (ptx::lane_index() == 0) shared_.head = head;
  }

  // Each thread adds up a block of 2 x 4 sums, over the samples in their order.
  __device__ __forceinline__ void fit() {
    constexpr int kTaps = BrickHead::kTaps;
    auto& [around, equations, features] = shared_.fit;
    const int lane = ptx::lane_index();
    float sums[2][4] = {};
#pragma unroll 1
    for (int index = 0; index < SampleRow::kCount; ++index) {
      const SampleRow sample = SampleRow::of(brick_, index);
      Bits bits[Neighbourhood::kRows];
      bool is_present[Neighbourhood::kRows];
#pragma unroll
      for (int row = 0; row < Neighbourhood::kRows; ++row) {
        const int own_row = sample.row - Neighbourhood::rows_up(row);
        const int position = sampled(sample.plane - Neighbourhood::planes_back(row), own_row, sample.column);
        is_present[row] = position >= 0 && Neighbourhood::has_row(sample, a_.grid.is_solid, row);
        bits[row] = bits_at(is_present[row] ? own_row : 0, is_present[row] ? position : 0);
      }
#pragma unroll
      for (int row = 0; row < Neighbourhood::kRows; ++row)
        around.integers[row][lane] = is_present[row] ? map_.integer_of(bits[row], quantizer_) : kAbsent;
      __syncwarp();
      float own[kTaps + 1];
      around.features(sample, a_.grid.is_solid, lane, own);
#pragma unroll
      for (int i = 0; i <= kTaps; ++i) features[i][lane] = own[i];
      __syncwarp();
#pragma unroll 2
      for (int first = 0; first < kWarpSize; first += 4) {
        const auto four_of = [&](int feature) {
          return *reinterpret_cast<const float4*>(&shared_.fit.features[min(feature, kTaps)][first]);
        };
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float4 b = four_of(lane % 4 + 4 * j);
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const float4 a = four_of(lane / 4 + 8 * i);
            sums[i][j] = fused_multiply_add(
                a.w, b.w,
                fused_multiply_add(a.z, b.z, fused_multiply_add(a.y, b.y, fused_multiply_add(a.x, b.x, sums[i][j]))));
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (const int row = lane / 4 + i / 4 * 8; row < kTaps)
        equations.sums[row][lane % 4 + i % 4 * 4] = sums[i / 4][i % 4];
    }
    __syncwarp();
    if (lane < kTaps) equations.add_ridge(lane);
#pragma unroll 1
    for (int pivot = 0; pivot < kTaps; ++pivot) {
      __syncwarp();
      if (lane > pivot && lane <= kTaps) equations.eliminate(pivot, lane);
    }
    __syncwarp();
    if (lane < kTaps) shared_.head.weights[lane] = equations.weight(lane);
    __syncwarp();
  }

  // Brings the integers of a block of steps into the ring. kIsPlain: they are f32 or f64, and have steps.
  template <bool kIsPlain>
  __device__ __forceinline__ void load_block(int step) {
    constexpr int kInFlight = kIsPlain ? 8 : 4;
    const BrickValues<Real> map = kIsPlain ? BrickValues<Real>{F32::kDtype, false, map_.low_bits, map_.usual} : map_;
    int* const ring = shared_.ring[(step & (kRingSteps - 1)) + ptx::lane_index()];
    const Bits* row = static_cast<const Bits*>(a_.array.x) + places_.first();
#pragma unroll 1
    for (int first = 0; first < kWarpSize; first += kInFlight) {
      Bits bits[kInFlight];
      bool is_present[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int position = step + ptx::lane_index() - kSkew * (first + i);
        is_present[i] = has(first + i, position);
        bits[i] = 0;
        const Bits* const own = row + places_.in_lane(position);
        if (is_present[i]) bits[i] = kIsPlain ? *own : bits_at(first + i, position);
        row += places_.row();
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int integer = map.integer_of(bits[i], quantizer_);
        ring[first + i] = is_present[i] ? integer : kAbsent;
      }
    }
  }

  // Past the room, halfwords are only counted.
  __device__ __forceinline__ void put(int place, u32 half) const {
    if (static_cast<u32>(place) < static_cast<u32>(max(room_, 0))) halves_[place] = static_cast<u16>(half);
  }

  template <bool kIsRaw>
  __device__ __forceinline__ void write_rests(int step) {
#pragma unroll 1
    for (int lane = 0; lane < brick_.height; ++lane) {
      const int position = step + ptx::lane_index() - kSkew * lane;
      const int integer = kIsRaw ? (has(lane, position) ? kOther : kAbsent)
                                 : shared_.ring[(step & (kRingSteps - 1)) + ptx::lane_index()][lane];
      const int own = map_.rest_halves(integer);
      if (__any_sync(ptx::kFullMask, own != 0) == 0) continue;
      int all;
      const int place = count_ + halves_before(own, all);
      count_ += all;
      const Bits rest = own != 0 ? map_.rest_of(integer, bits_at(lane, position), quantizer_) : 0;
#pragma unroll 1
      for (int i = 0; i < own; ++i) put(place + i, static_cast<u32>(rest >> 16 * i));
    }
  }

  // Writes the raw bits and the rests, and keeps the symbols. Returns whether all integers are `first`, with no rests.
  __device__ __forceinline__ bool predict(int first) {
    const int lane = ptx::lane_index();
    WarpPredictor predictor(shared_.head, brick_);
    __syncwarp();
#pragma unroll 4
    for (int step = kBlockSteps; step < kRingSteps; ++step) shared_.ring[step][lane] = kAbsent;
    // A lane's raw bits fill halfwords, each of which is reserved at the step where a decoder reads it.
    u32 pending = 0;
    u32 room = 0;
    int place = -1;
    bool varies = map_.low_bits != 0 || first == kOther;
    const bool is_solid = a_.grid.is_solid;
    u16* symbols = symbols_ + lane;
#pragma unroll 1
    for (int block = 0; block < brick_.steps(); block += kBlockSteps) {
      __syncwarp();
      is_uniformly(bytes_of_dtype(a_.dtype) != 2 && !map_.is_exact) ? load_block<true>(block)
                                                                    : load_block<false>(block);
      __syncwarp();
      // The next block's values arrive in L2 meanwhile.
      if (const int ahead = block + kBlockSteps + kBlockSteps / 2 - kSkew * lane; ahead >= 0 && ahead < length_)
        ptx::prefetch_l2(static_cast<const u8*>(a_.array.x) + places_.offset(lane, ahead) * bytes_of_dtype(a_.dtype));
      bool has_rests = map_.low_bits != 0;
#pragma unroll 2
      for (int step = block; step < block + kBlockSteps; ++step, symbols += kWarpSize) {
        const int integer = shared_.ring[step & (kRingSteps - 1)][lane];
        const auto guess =
            predictor.guess(is_solid ? shared_.ring[(step - brick_.width) & (kRingSteps - 1)][lane] : kAbsent);
        const ThreadResidual residual = ThreadResidual::of(integer, guess);
        predictor.learn(integer);
        *symbols = integer == kAbsent ? kIdleSymbol : guess.context * kSymbols + residual.symbol;
        has_rests |= integer == kOther;
        varies |= integer != first && integer != kAbsent;
#pragma unroll
        for (u32 done = 0; done < 32; done += 16) {
          if (!is_uniformly(residual.width > done)) break;
          const u32 width = residual.width_from(done);
          const u32 overflowing = __ballot_sync(ptx::kFullMask, width > room);
          pending |= (residual.bits >> done & 0xFFFF) << (16 - room);
          if (width > room) {
            put(place, pending);
            place = count_ + ptx::rank_among(overflowing);
            pending >>= 16;
            room += 16;
          }
          room -= width;
          count_ += __popc(overflowing);
        }
      }
      if (__any_sync(ptx::kFullMask, has_rests) != 0) write_rests<false>(block);
    }
    put(place, pending);
    return __any_sync(ptx::kFullMask, varies) == 0;
  }

  __device__ __forceinline__ void spill(u32& state, bool must) {
    const u32 spilling = __ballot_sync(ptx::kFullMask, must);
    if (must) {
      put(count_ + ptx::rank_among(spilling), state);
      state >>= 16;
    }
    count_ += __popc(spilling);
  }

  // A lane reads back the symbols that it wrote itself.
  __device__ __forceinline__ void run_rans(const u32* spans) {
    constexpr int kInFlight = 16;
    u32 state = kSlots;
#pragma unroll 1
    for (int first = brick_.steps() - kInFlight; first >= 0; first -= kInFlight) {
      u32 own[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) own[i] = symbols_[(first + i) * kWarpSize + ptx::lane_index()];
      if (first >= 4 * kInFlight && ptx::lane_index() < kInFlight / 2)
        ptx::prefetch_l2(symbols_ + (first - 4 * kInFlight + 2 * ptx::lane_index()) * kWarpSize);
#pragma unroll
      for (int i = kInFlight - 1; i >= 0; --i) {
        const u32 span = spans[own[i]];
        spill(state, ThreadRans::must_spill(state, span));
        state = ThreadRans::put(state, span);
      }
    }
    spill(state, state > 0xFFFF);
    spill(state, length_ > 0);
  }

  const Arguments& a_;
  const Quantizer<Real>& quantizer_;
  const Brick& brick_;
  WarpShared& shared_;
  BrickPlaces places_;
  BrickValues<Real> map_;
  int length_;
  u16* symbols_;
  u32* words_;
  u16* halves_;
  int room_;
  int count_ = 0;  // The halfwords so far.
};

// It is not inlined, since the look-back's spinning would make the compiler guard every vote of the encoder.
template <class Arch>
__device__ __noinline__ void place_brick(const Arguments& a, i64 index, i64 number, const u32* words, int bytes) {
  const ArrayToEncode& array = a.array;
  const int lane = ptx::lane_index();
  const DecoupledLookBack look_back(array.states, index);
  if (lane == 0) look_back.publish_aggregate(bytes);
  const u64 start = look_back.exclusive_prefix<Arch>();
  const u64 end = a.state->found.earlier_bytes + start + bytes;
  if (lane == 0) {
    look_back.publish_inclusive_prefix(start + bytes);
    if (index == array.batches - 1) *array.chunk_bytes = end;
  }
  if (array.index != nullptr && lane < 2) array.index[2 * index + lane] = static_cast<u32>(end >> 32 * lane);
  const u64 place = array.has_own_chunks ? start : end - bytes;
  if (is_uniformly(place + bytes > static_cast<u64>(array.room))) return;
  u32* const to = reinterpret_cast<u32*>(array.chunks + place);
  const u32 checksum = checksum_of_brick<Arch>(words, bytes / 4, number, [&](int i, u32 word) { to[i] = word; });
  if (lane == 0) to[0] = checksum;
}

template <class Arch, class Format, class T, CompressTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  using Real = typename Element<T>::Real;
  __shared__ u32 spans[kIdleSymbol + 1];
  __shared__ WarpShared of_warps[kTile.warps];
  const int lane = ptx::lane_index();
#pragma unroll 1
  for (int i = static_cast<int>(threadIdx.x); i <= kIdleSymbol; i += kTile.threads())
    spans[i] = i < kIdleSymbol ? span_of(i / kSymbols, i % kSymbols) : kIdleSpan;
  ptx::griddep_wait<Arch>();
  const Quantizer<Real> own_quantizer = a.state->found.quantizer<Real>();
  __syncthreads();

  u8* const slot = a.slots + (i64{blockIdx.x} * kTile.warps + ptx::warp_index()) * a.slot_bytes;
  const i64 bricks = a.bricks.size();
  // Warps past the bricks have no slot.
  if (i64{blockIdx.x} * kTile.warps + ptx::warp_index() >= bricks) return;
#pragma unroll 1
  for (;;) {
    const auto index =
        static_cast<i64>(__shfl_sync(ptx::kFullMask, lane == 0 ? atomicAdd(&a.state->next_batch, u64{1}) : 0, 0));
    if (is_uniformly(index >= bricks)) return;
    const Brick brick = uniform_brick(a.grid.brick(a.bricks, index));
    BrickEncoder<Arch, Real> encoder(a, own_quantizer, brick, of_warps[ptx::warp_index()], slot);
    const int bytes = uniform(encoder.encode(spans));

    place_brick<Arch>(a, index, brick.number, encoder.words(), bytes);
  }
}

}  // namespace kernlet::kernels::compress_bricks
