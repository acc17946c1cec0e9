// An optimizer's step for one block. A short block is padded with zeros, so that every loop is of whole vectors.
#pragma once

#include "core/cpu/vector/conversions.hpp"

namespace kernlet::cpu {

template <class V>
class BlockKernel {
 public:
  static i64 step(const Job& job, int parameter, optimize::Rule rule, const optimize::Update& update, i64 first) {
    using namespace optimize;
    using Op = op::Optimize;
    const auto tensor = [&](const TensorSlot& slot) -> const kl_tensor& {
      return job[Op::of_parameter(parameter, slot)];
    };
    const Span span{first, static_cast<int>(lesser<i64>(tensor(Op::kValues).shape[0] - first, kBlock))};
    Blocks blocks;
    if (span.length < kBlock) blocks = {};
    load_floats(tensor(Op::kValues), span, blocks.values);
    load_floats(tensor(Op::kGradient), span, blocks.gradients);
    load_moment<FirstMap>(tensor(Op::kFirst), tensor(Op::kFirstScales), span, blocks.firsts);
    load_moment<SecondMap>(tensor(Op::kSecond), tensor(Op::kSecondScales), span, blocks.seconds);
    const int skipped = rule == Rule::kLion  ? apply<Rule::kLion>(update, span.length, blocks)
                        : rule == Rule::kSgd ? apply<Rule::kSgd>(update, span.length, blocks)
                                             : apply<Rule::kAdam>(update, span.length, blocks);
    store_floats(tensor(Op::kValues), span, blocks.values);
    store_moment<FirstMap>(tensor(Op::kFirst), tensor(Op::kFirstScales), span, update.dither(), blocks.firsts);
    store_moment<SecondMap>(tensor(Op::kSecond), tensor(Op::kSecondScales), span, update.dither(), blocks.seconds);
    return skipped;
  }

 private:
  static constexpr int kLength = optimize::kBlock;
  using Block = float[kLength];

  struct Span {
    i64 first;
    int length;
  };

  struct alignas(64) Blocks {
    Block values;
    Block gradients;
    Block firsts;
    Block seconds;
  };

  static u8* start_of(const kl_tensor& tensor, Span span) {
    return static_cast<u8*>(tensor.data) + span.first * bytes_of_dtype(tensor.dtype);
  }

  static void load_floats(const kl_tensor& from, Span span, Block& block) {
    Conversions<V>::widen(start_of(from, span), from.dtype, span.length, block);
  }

  static void store_floats(const kl_tensor& to, Span span, const Block& block) {
    Conversions<V>::narrow(block, span.length, start_of(to, span), to.dtype);
  }

  template <class Map>
  static void load_moment(const kl_tensor& from, const kl_tensor& scales, Span span, Block& block) {
    static constexpr typename Map::Levels kLevels = Map::levels();
    if (from.dtype == KL_F32) load_floats(from, span, block);
    if (from.dtype != KL_U8) return;
    const u8* codes = start_of(from, span);
    const float scale = static_cast<const float*>(scales.data)[span.first / kLength];
    int i = 0;
    for (; i + V::kLanes <= span.length; i += V::kLanes)
      store_vector(block + i, V::gather(kLevels.of, V::load_bytes(codes + i)) * scale);
#pragma GCC unroll 1
    for (; i < span.length; ++i) block[i] = kLevels.of[codes[i]] * scale;
  }

  template <class Map>
  [[gnu::flatten]] static void store_moment(const kl_tensor& to, const kl_tensor& scales, Span span,
                                            const optimize::Dither dither, const Block& block) {
    if (to.dtype == KL_F32) store_floats(to, span, block);
    if (to.dtype != KL_U8) return;
    u32 largest = 0;
#pragma GCC unroll 1
    for (const float value : block) largest = greater(largest, magnitude_bits(value));
    const optimize::MomentScale scale(largest);
    static_cast<float*>(scales.data)[span.first / kLength] = scale.scale;
    alignas(64) u32 wide[kLength];
#pragma GCC unroll 1
    for (int i = 0; i < kLength; ++i) wide[i] = Map::code_of(block[i] * scale.factor, dither.at(i));
    alignas(64) u8 codes[kLength];
#pragma GCC unroll 1
    for (int i = 0; i < kLength; ++i) codes[i] = static_cast<u8>(wide[i]);
    std::memcpy(start_of(to, span), codes, span.length);
  }

  // The padding stays zero.
  template <optimize::Rule kRule>
  [[gnu::flatten]] static int apply(const optimize::Update update, int length, Blocks& blocks) {
    constexpr bool kHasSecond = kRule == optimize::Rule::kAdam;
    int skipped = 0;
#pragma GCC unroll 1
    for (int i = 0; i < kLength; ++i) {
      optimize::State state{blocks.values[i], blocks.firsts[i], kHasSecond ? blocks.seconds[i] : 0};
      const bool is_sound = update.template apply<kRule>(blocks.gradients[i], state);
      skipped += (is_sound ? 0 : 1) & (i < length ? 1 : 0);
      blocks.values[i] = state.value;
      blocks.firsts[i] = state.first;
      blocks.seconds[i] = state.second;
    }
    return skipped;
  }
};

}  // namespace kernlet::cpu
