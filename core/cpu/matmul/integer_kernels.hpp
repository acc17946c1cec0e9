// Matmul's inner loops for an x in 8 bits. A run's products are summed exactly, and then scaled. loops.hpp gives the
// layouts.
#pragma once

#include "core/cpu/matmul/block_readers.hpp"

namespace kernlet::cpu {

template <class V, class Reader>
class IntegerKernels {
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;
  using Products = typename V::template Products<Reader::kBits>;
  static constexpr i64 kLanes = V::kLanes;
  // A piece is four lanes, which hold half a run's codes.
  static constexpr int kPieces = V::kLanes / 4;
  static constexpr int kTileRows = V::kRegisters == 32 ? 6 : 4;

  static constexpr int kStepBytes = Reader::kStepRuns / Reader::kBlockRuns * Reader::kBlockBytes;
  // A scale and a minimum for each run.
  static constexpr int kBlockFactors = 2 * Reader::kBlockRuns;

  // `visit` takes a step's blocks and the number of its first run. A short last step is padded with zeros.
  template <class Visitor>
  [[gnu::always_inline]] static void for_each_step(const u8* blocks, i64 runs, const Visitor& visit) {
    constexpr i64 kSteps = lesser(kPrefetchStep / kStepBytes, 3);
    i64 run = 0;
#pragma GCC unroll 1
    for (; run + kSteps * Reader::kStepRuns <= runs; run += kSteps * Reader::kStepRuns, blocks += kSteps * kStepBytes) {
      prefetch_after<sizeof(Floats)>(blocks);
      KL_EACH
      for (i64 step = 0; step < kSteps; ++step) visit(blocks + step * kStepBytes, run + step * Reader::kStepRuns);
    }
    if constexpr (kSteps * Reader::kStepRuns > Reader::kBlockRuns) {
      u8 padded[kStepBytes] = {};
#pragma GCC unroll 1
      for (; run < runs; run += Reader::kStepRuns, blocks += kStepBytes) {
        const bool is_short = run + Reader::kStepRuns > runs;
        for (i64 i = 0; is_short && i < runs - run; ++i)
          std::memcpy(padded + i * Reader::kBlockBytes, blocks + i * Reader::kBlockBytes, Reader::kBlockBytes);
        visit(is_short ? padded : blocks, run);
      }
    }
  }

  [[gnu::always_inline]] static Floats products_of(const RunHalves<V>& codes, const RoundedToken& x, i64 run) {
    const signed char* inputs = x.codes + run * kRunLength;
    const Ints base = base_of(x.bases + run * 4);
    Ints products = Products::add(Products::start(base), codes.first, load_vector<Ints>(inputs));
    products = Products::add(products, codes.second, load_vector<Ints>(inputs + sizeof(Ints)));
    return Conversions<V>::floats_of(Products::finish(products, base));
  }

  [[gnu::flatten]] static float multiply_row(const u8* row, i64 runs, const RoundedToken& given) {
    const RoundedToken x = given;
    Floats sums{};
    Floats of_factors[kWidestVector / kLanes] = {};  // Only the minimums' half counts.
    for_each_step(row, runs, [&](const u8* step, i64 first) {
      if constexpr (Reader::kHasMinimums) {
        alignas(64) float scales[kBlockFactors];
        KL_EACH
        for (int i = 0; i < kBlockFactors; i += kLanes) {
          const Floats both = Reader::read_factors(step, i) * load_vector<Floats>(x.factors + 2 * first + i);
          store_vector(scales + i, both);
          of_factors[i / kLanes] += both;
        }
        Floats own{};
        KL_EACH
        for (int run = 0; run < Reader::kStepRuns; run += kPieces) {
          const Floats products = products_of(Reader::read_codes(step, run), x, first + run);
          own = run == 0 ? products * V::spread(scales, 2) : V::multiply_add(products, V::spread(scales + run, 2), own);
        }
        sums += own;
      } else {
        const Floats scales = Reader::read_scales(step) * load_vector<Floats>(x.scales + first * 4);
        sums = V::multiply_add(products_of(Reader::read_codes(step, 0), x, first), scales, sums);
      }
    });
    float of_minimums = 0;
    for (int i = Reader::kBlockRuns; Reader::kHasMinimums && i < kBlockFactors; ++i)
      of_minimums += of_factors[i / kLanes][i % kLanes];
    return V::sum(sums) + of_minimums;
  }

  [[gnu::flatten]] static void unpack(const u8* blocks, int runs, UnpackedRow& row) {
    for_each_step(blocks, runs, [&](const u8* step, i64 first) {
      if constexpr (Reader::kHasMinimums) {
        KL_EACH
        for (int i = 0; i < kBlockFactors; i += kLanes)
          store_vector(row.factors + 2 * first + i, Reader::read_factors(step, i));
      } else {
        store_vector(row.factors + 4 * first, Reader::read_scales(step));
      }
      KL_EACH
      for (int run = 0; run < Reader::kStepRuns; run += kPieces) {
        const RunHalves<V> codes = Reader::read_codes(step, run);
        store_vector(row.codes + (first + run) * kRunLength, codes.first);
        store_vector(row.codes + (first + run) * kRunLength + sizeof(Ints), codes.second);
      }
    });
  }

  template <int kVectors>
  static void microkernel(const UnpackedRow* rows, const u32* x, int runs, float* sums) {
    Floats acc[kTileRows][kVectors] = {};
#pragma GCC unroll 1
    for (u32 run = 0; run < static_cast<u32>(runs); ++run, x += 2 * kLanes * kRoundedLines) {
      const auto line = [&](i64 index, i64 v) { return x + (2 * index + v) * kLanes; };
      const u8* codes = rows->codes + 2 * sizeof(Ints) * (run / kPieces) + run % kPieces * u64{kRunLength / 2};
      const u32 scale_at = Reader::kHasMinimums ? 2 * run - run % Reader::kBlockRuns : 4 * run;
      Ints products[kTileRows][kVectors];
      KL_EACH
      for (int i = 0; i < kTileRows * kVectors; ++i)
        products[i / kVectors][i % kVectors] = Products::start(base_of(line(kBaseLine, i % kVectors)));
      KL_EACH
      for (i64 step = 0; step < kRunLength / 4; ++step) {
        Ints inputs[kVectors];
        KL_EACH
        for (int v = 0; v < kVectors; ++v) inputs[v] = load_vector<Ints>(line(step, v));
        KL_EACH
        for (i64 r = 0; r < kTileRows; ++r) {
          const auto four =
              splat<Ints>(load<int>(codes + r * sizeof(UnpackedRow) + step / 4 * sizeof(Ints) + step % 4 * 4));
          KL_EACH
          for (int v = 0; v < kVectors; ++v) products[r][v] = Products::add(products[r][v], four, inputs[v]);
        }
      }
      KL_EACH
      for (int i = 0; i < kTileRows * kVectors; ++i) {
        const int r = i / kVectors;
        const int v = i % kVectors;
        const Floats whole = Conversions<V>::floats_of(Products::finish(products[r][v], base_of(line(kBaseLine, v))));
        Floats& total = acc[r][v];
        total = V::multiply_add(whole * load_vector<Floats>(line(kScaleLine, v)),
                                splat<Floats>(rows[r].factors[scale_at]), total);
        if constexpr (Reader::kHasMinimums)
          total = V::multiply_add(load_vector<Floats>(line(kSumLine, v)),
                                  splat<Floats>(rows[r].factors[scale_at + Reader::kBlockRuns]), total);
      }
    }
    KL_EACH
    for (i64 i = 0; i < i64{kTileRows} * kVectors; ++i) {
      float* own = sums + i / kVectors * kAccumulatorPitch + i % kVectors * kLanes;
      store_vector(own, load_vector<Floats>(own) + acc[i / kVectors][i % kVectors]);
    }
  }

  [[gnu::always_inline]] static Ints base_of(const void* line) {
    return Reader::kZero != 0 ? load_vector<Ints>(line) : Ints{};
  }

  static void multiply_tile(const UnpackedRow* rows, const u32* x, int runs, int tokens, float* sums) {
    (tokens > kLanes ? microkernel<2> : microkernel<1>)(rows, x, runs, sums);
  }

 public:
  static constexpr IntegerLoops kLoops = {
      Reader::kZero, Reader::kBlockRuns, Reader::kBlockBytes, kTileRows, multiply_row, unpack, multiply_tile};
};

template <class V>
const IntegerLoops* integer_loops_for(int format) {
  if (format == gguf::Q40::kId) return &IntegerKernels<V, CentredReader<V, gguf::Q40, 4>>::kLoops;
  if (format == gguf::Q80::kId) return &IntegerKernels<V, CentredReader<V, gguf::Q80, 8>>::kLoops;
  return format == gguf::Q4K::kId ? &IntegerKernels<V, Q4KReader<V>>::kLoops : nullptr;
}

}  // namespace kernlet::cpu
