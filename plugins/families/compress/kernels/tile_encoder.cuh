// A warp encodes a tile by the rules of docs/reference/stream-format.md. Each lane keeps its 32 values in registers,
// where they become integers and then residuals.
#pragma once

#include "plugins/families/compress/kernels/lane_bits.cuh"
#include "plugins/families/compress/kernels/tile_rows.cuh"

namespace kernlet::kernels {

template <class Arch, class T, bool kHasRows>
class TileEncoder {
 public:
  using Types = TileTypes<T>;
  using Real = typename Types::Real;
  using Integer = typename Types::Integer;
  using Input = TileInput<Arch, T, kHasRows>;
  using TileKind = compressed::TileKind;

  // Chooses how the tile is stored. The registers hold one attempt at a time, so steps may be tried twice.
  __device__ __forceinline__ compressed::TileDescriptor plan(const Input& input,
                                                             const compressed::Quantizer<Real>& quantizer) {
    constexpr int kNotTried = 1 << 20;  // Larger than any body.
    const int raw_bytes = input.raw_bytes();
    const int most_bytes = compressed::most_packed_bytes(raw_bytes);
    int stepped_bytes = kNotTried;
#pragma unroll 1
    for (bool is_exact = quantizer.step == 0;; is_exact = !is_exact) {
      if (is_exact) {
        load_exact(input);
      } else if (!quantize(input, quantizer)) {
        continue;
      }
      predict(is_exact ? Integer{1} << (8 * sizeof(T) - 1) : 0);
      const int bytes = exception_bytes_ + residual_bytes_;
      if (is_exact) {
        if (bytes < stepped_bytes && bytes <= most_bytes) return {bytes, order_, kind_};
        if (stepped_bytes > most_bytes) return {raw_bytes, compressed::TileDescriptor::kRawOrder, TileKind::kExact};
      } else {
        if (stepped_bytes != kNotTried || !compressed::should_try_exact(bytes, raw_bytes))
          return {bytes, order_, kind_};
        stepped_bytes = bytes;
      }
    }
  }

  // Writes the body of a tile that is not raw. The body may overwrite the rows, and has room for one more word.
  __device__ __forceinline__ void write(const Input& input, u32* body) const {
    __syncwarp();
    if (exception_bytes_ != 0) write_exceptions(input, body);
    u32* const head = body + exception_bytes_ / 4;
    u32* const residuals = head + (order_ != 0 ? sizeof(Integer) / 4 : 0);
    const bool is_first = ptx::lane_index() == 0;
    if (is_first && order_ != 0) {
#pragma unroll
      for (u32 word = 0; word < sizeof(Integer) / 4; ++word) head[word] = static_cast<u32>(u64{anchor_} >> 32 * word);
    }
    if (lanes_ != 0) {
      if (is_first) head[residual_bytes_ / 4 - 1] = 0;
      __syncwarp();
      LaneWriter writer(residuals,
                        compressed::kResidualHeadBytes + compressed::kWidthCodesBytes * __popc(lanes_) + bytes_before_);
      with_merging<Integer>(widest_, [&](auto merged) { writer.write<decltype(merged)::kValue>(values_, widths_); });
      __syncwarp();
      writer.finish();
      __syncwarp();
      // The head goes last, since a lane's first word may overlap it.
      u16* const halves = reinterpret_cast<u16*>(residuals + 1);
      if (is_first) {
        residuals[0] = lanes_;
        halves[0] = packing_.bits();
      }
      int codes = 0;
#pragma unroll
      for (int i = 0; i < compressed::kLaneGroups; ++i)
        codes |= packing_.code_of(widths_[i]) << compressed::kWidthCodeBits * i;
      if (codes != 0) halves[1 + ptx::rank_among(lanes_)] = static_cast<u16>(codes);
    }
    __syncwarp();
  }

 private:
  static constexpr int kLength = compressed::kLaneLength;
  static constexpr int kGroup = compressed::kGroupLength;

  __device__ __forceinline__ void load_exact(const Input& input) {
    input.for_each_of_lane([&](int i, Integer bits) { values_[i] = bits; });
    kind_ = TileKind::kExact;
    exception_bytes_ = 0;
  }

  // Quantizes the usual tile, which has no exception and no fill value. Returns false if this may be another kind.
  __device__ __forceinline__ bool quantize_plain(const Input& input, const compressed::Quantizer<Real>& quantizer) {
    if (quantizer.has_fill) return false;
    // A 16-bit type's error needs no test. This product is below 2^128.
    const Real surely_accepted = (quantizer.most_steps - 1) * quantizer.step;
    bool is_plain = true;
    input.for_each_of_lane([&](int i, Integer bits) {
      const auto [steps, is_accepted] = quantizer.template quantize<false>(Types::widen(bits));
      values_[i] = steps;
      is_plain &= sizeof(T) == 2 ? magnitude_of(Types::widen(bits)) < surely_accepted : is_accepted;
    });
    return __ballot_sync(ptx::kFullMask, !is_plain) == 0;
  }

  // Quantizes the tile. Returns false if every value is an exception. The barriers make the compiler read the values
  // again, instead of keeping them in registers.
  __device__ __forceinline__ bool quantize(const Input& input, const compressed::Quantizer<Real>& quantizer) {
    kind_ = TileKind::kSteps;
    exception_bytes_ = 0;
    if (quantize_plain(input, quantizer)) return true;
    __syncwarp();
    exceptions_ = 0;
    input.for_each_of_lane([&](int i, Integer bits) {
      const auto [steps, is_accepted] = quantizer.quantize(Types::widen(bits));
      values_[i] = steps;
      if (!is_accepted) exceptions_ |= 1U << i;
    });
    const u32 exception_lanes = __ballot_sync(ptx::kFullMask, exceptions_ != 0);
    if (exception_lanes == 0) return true;
    const u32 accepting_lanes = __ballot_sync(ptx::kFullMask, exceptions_ != ~0U);
    if (accepting_lanes == 0) return false;

    // Each exception takes the integer before it, or at the start the first accepted one.
    const auto steps_at = [&](int i) {
      return quantizer.quantize(Types::widen(input.of_lane(i & (kLength - 1)))).steps;
    };
    const u32 earlier = accepting_lanes & ptx::lanemask_lt();
    const Integer last_before = __shfl_sync(ptx::kFullMask, steps_at(31 - __clz(~exceptions_)), 31 - __clz(earlier));
    const Integer first_of_tile =
        __shfl_sync(ptx::kFullMask, steps_at(__ffs(~exceptions_) - 1), __ffs(accepting_lanes) - 1);
    Integer previous = earlier != 0 ? last_before : first_of_tile;
    first_exception_ = __shfl_sync(ptx::kFullMask, input.of_lane((__ffs(exceptions_) - 1) & (kLength - 1)),
                                   __ffs(exception_lanes) - 1);
    Integer differences = 0;
    __syncwarp();
    input.for_each_of_lane([&](int i, Integer bits) {
      if ((exceptions_ >> i & 1) != 0) {
        values_[i] = previous;
        differences |= bits ^ first_exception_;
      }
      previous = values_[i];
    });
    const bool are_alike = __ballot_sync(ptx::kFullMask, differences != 0) == 0;
    kind_ = are_alike ? TileKind::kStepsAndOneException : TileKind::kStepsAndExceptions;
    exception_bytes_ = compressed::exception_bytes(
        __popc(exception_lanes), are_alike ? 1 : ptx::redux_add<Arch>(__popc(exceptions_)), T::kDtype);
    return true;
  }

  // Shifts out the low bits that are zero in all integers, and folds a sign that varies below the magnitude.
  __device__ __forceinline__ void narrow_integers(Integer sign) {
    packing_ = {};
    // Quantized values nearly always include an odd one, which ends the search at once.
    if (sign == 0 && __ballot_sync(ptx::kFullMask, ((values_[0] | values_[kLength / 2]) & 1) != 0) != 0) return;
    Integer in_any = 0;
    Integer not_in_all = 0;
#pragma unroll
    for (const Integer value : values_) {
      in_any |= value;
      not_in_all |= ~value;
    }
    in_any = ptx::redux_or<Arch>(in_any);
    const Integer varying = in_any & ptx::redux_or<Arch>(not_in_all);
    if (varying == 0) return;
    const int shift = packing_.shift = ptx::bit_width<Integer>(in_any & (0 - in_any)) - 1;
    packing_.is_folded = (varying & sign) != 0;
#pragma unroll
    for (Integer& value : values_) {
      const Integer folded = (value & ~sign) >> shift << 1 | ((value & sign) != 0 ? 1 : 0);
      value = packing_.is_folded ? folded : static_cast<typename Precision<Real>::Signed>(value) >> shift;
    }
  }

  // Chooses the order of the differences, 0 to 2, that packs one sampled group of each lane best.
  __device__ __forceinline__ void choose_order() {
    constexpr int kFirst = compressed::kSampledGroup * kGroup;
    Integer bits[compressed::kOrders] = {};
#pragma unroll
    for (int i = kFirst; i < kFirst + kGroup; ++i) {
      bits[0] |= compressed::width_bits(values_[i]);
      bits[1] |= compressed::width_bits<Integer>(values_[i] - values_[i - 1]);
      bits[2] |= compressed::width_bits<Integer>((values_[i] - values_[i - 1]) - (values_[i - 1] - values_[i - 2]));
    }
    int least = 0;
#pragma unroll
    for (int order = 0; order < compressed::kOrders; ++order) {
      const int cost = ptx::redux_add<Arch>(ptx::bit_width(bits[order]));
      if (order == 0 || cost < least) {
        least = cost;
        order_ = order;
      }
    }
  }

  // Before the tile's first integer lies the anchor, which equals it, and before its first difference a 0.
  __device__ __forceinline__ void delta_encode() {
    const Integer before = __shfl_up_sync(ptx::kFullMask, values_[kLength - 1], 1);
#pragma unroll
    for (int i = kLength - 1; i > 0; --i) values_[i] -= values_[i - 1];
    values_[0] = ptx::lane_index() == 0 ? 0 : values_[0] - before;
  }

  // Turns the integers into residuals, and sizes the body. `sign` is the sign bit if the integers are bit patterns, and
  // otherwise 0.
  __device__ __forceinline__ void predict(Integer sign) {
    narrow_integers(sign);
    choose_order();
    anchor_ = values_[0];
#pragma unroll 1
    for (int round = 0; round < order_; ++round) delta_encode();

    int widest = 0;
#pragma unroll
    for (int group = 0; group < compressed::kLaneGroups; ++group) {
      Integer bits = 0;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) bits |= compressed::width_bits(values_[group * kGroup + i]);
      widths_[group] = ptx::bit_width(bits);
      widest = max(widest, widths_[group]);
    }
    lanes_ = __ballot_sync(ptx::kFullMask, widest != 0);
    widest_ = ptx::redux_max<Arch>(widest);
    packing_.base = max(widest_ - compressed::kLargestWidthCode, 0);
    int bytes = 0;
#pragma unroll
    for (int& width : widths_) bytes += width = packing_.width_of(packing_.code_of(width));
    // A prefix sum gives each lane its offset in the body.
    const int inclusive = ptx::warp_inclusive_sum(bytes);
    bytes_before_ = inclusive - bytes;
    residual_bytes_ = compressed::residual_bytes<Integer>(order_, __popc(lanes_),
                                                          __shfl_sync(ptx::kFullMask, inclusive, kWarpSize - 1));
  }

  __device__ __forceinline__ void write_exceptions(const Input& input, u32* body) const {
    const u32 lanes = __ballot_sync(ptx::kFullMask, exceptions_ != 0);
    if (ptx::lane_index() == 0) {
      body[0] = lanes;
      body[exception_bytes_ / 4 - 1] = 0;
    }
    if (exceptions_ != 0) body[1 + ptx::rank_among(lanes)] = exceptions_;
    __syncwarp();
    const auto store = [values = reinterpret_cast<u16*>(body + 1 + __popc(lanes))](int index, Integer bits) {
#pragma unroll
      for (u32 half = 0; half < sizeof(T) / 2; ++half)
        values[index * sizeof(T) / 2 + half] = static_cast<u16>(bits >> 16 * half);
    };
    if (kind_ == TileKind::kStepsAndOneException) {
      if (ptx::lane_index() == 0) store(0, first_exception_);
      return;
    }
    int index = ptx::warp_inclusive_sum(__popc(exceptions_)) - __popc(exceptions_);
    for (u32 left = exceptions_; left != 0; left &= left - 1) {
      store(index++, input.in_global_memory(ptx::lane_index() * kLength + __ffs(left) - 1));
    }
  }

  // These differ between lanes.
  Integer values_[kLength];
  Integer anchor_;  // Only lane 0's is stored.
  LaneWidths widths_;
  int bytes_before_;
  u32 exceptions_;
  // These are the same in every lane.
  Integer first_exception_;
  compressed::Packing packing_;
  TileKind kind_;
  int order_;
  int widest_;
  u32 lanes_;
  int exception_bytes_;
  int residual_bytes_;
};

}  // namespace kernlet::kernels
