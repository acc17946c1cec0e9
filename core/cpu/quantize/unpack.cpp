// The first half of decoding, which gains little from wider vectors and so serves every variant.
#include "core/cpu/quantize/loops.hpp"
#include "core/cpu/quantize/nibble_order.hpp"
#include "core/formats/formats.hpp"

namespace kernlet::cpu {
namespace {

using Rule = UnpackedRuns::Rule;

struct Place {
  UnpackedRuns& runs;
  i64 index;

  [[nodiscard]] u8* codes() const { return runs.codes + index * kRunLength; }
  void set(Rule rule, const float (&scales)[2], const float (&offsets)[2] = {0, 0}) const {
    runs.rule = rule;
    std::memcpy(runs.scales + 2 * index, scales, sizeof(scales));
    if (rule == Rule::kCentred || rule == Rule::kOffset)
      std::memcpy(runs.offsets + 2 * index, offsets, sizeof(offsets));
  }
};

template <int kZero>
void put(const CentredRun<kZero>& run, const Place& to) {
  run.codes.store(to.codes(), kRunLength);
  to.set(Rule::kCentred, run.scales, {kZero, kZero});
}

void put(const OffsetRun& run, const Place& to) {
  run.scaled.codes.store(to.codes(), kRunLength);
  to.set(Rule::kOffset, run.scaled.scales, run.offsets);
}

template <int kDistance>
void put(const TableRun<kDistance>& run, const Place& to) {
  NibbleOrder<TableRun<kDistance>>::unpack(run.nibbles.words, to.codes());
  to.set(Rule::kOf16, run.scales);
}

void put(const Map8::Run& run, const Place& to) {
  run.codes.store(to.codes(), kRunLength);
  to.set(Rule::kOf256, {run.scale.first, run.scale.first});
}

void put(RowInt8::Run run, const Place& to) {
  for (u32& word : run.codes.words) word ^= 128 * kEachByte;
  run.codes.store(to.codes(), kRunLength);
  to.set(Rule::kInt8, {run.scale, run.scale});
}

void put(const Fp8E4m3::Run& run, const Place& to) {
  run.codes.store(to.codes(), kRunLength);
  to.set(Rule::kOf256, {run.scale, run.scale});
}

template <class Run, int kBits = sizeof(Run::codes) * 8 / kRunLength>
  requires std::is_same_v<Run, typename Grouped<kBits>::Run>
void put(const Run& run, const Place& to) {
  if constexpr (kBits == 4) {
    NibbleOrder<Grouped<4>>::unpack(run.codes.words, to.codes());
  } else if constexpr (kBits == 8) {
    run.codes.store(to.codes(), kRunLength);
  } else {
    run.codes.template spread<kBits>().store(to.codes(), kRunLength);
  }
  to.set(Rule::kCentred, {run.scale, run.scale}, {static_cast<float>(run.zero), static_cast<float>(run.zero)});
}

// A format with another kind of run is left to the reference.
template <class Format>
concept Unpackable = requires(const Weights& w, const Place& to) { put(Format::fetch(w, 0, 0, kRunLength), to); };

// The copy of `given` tells the compiler that the bytes written do not change it.
template <class Format>
[[gnu::flatten]] void unpack(const Weights& given, i64 row, i64 column, int count, UnpackedRuns& runs) {
  const Weights w = given;
  for (i64 run = 0; run < count; ++run) put(Format::fetch(w, row, column + run * kRunLength, kRunLength), {runs, run});
}

void unpack_table4(const Weights& given, i64 row, i64 column, int count, UnpackedRuns& runs) {
  const Weights w = given;
  for (i64 run = 0, index = w.index_of(row, column); run < count; ++run, index += kRunLength) {
    const Place to{runs, run};
    NibbleOrder<Table4>::unpack(w.part<u8>(kCodes) + (index >> 1), to.codes());
    const float scale = Table4::scale_at(w, index);
    to.set(Rule::kOf16, {scale, scale});
  }
}

}  // namespace

UnpackRuns unpacker_for(const Weights& w) {
  UnpackRuns found = nullptr;
  with_format(w.format, [&]<class Format>(Format) {
    const bool has_split_runs =
        Format::kRules.blocks == Blocks::kPowerOfTwo && w.rows > 1 && w.columns % kRunLength != 0;
    if (w.has(kReordered) || has_split_runs) return;
    if constexpr (std::is_base_of_v<Table4, Format>) {
      found = unpack_table4;
    } else if constexpr (std::is_same_v<Format, Fp8E5m2>) {
      found = unpack<Fp8E4m3>;  // Only their tables differ.
    } else if constexpr (Unpackable<Format>) {
      found = unpack<Format>;
    }
  });
  return found;
}

}  // namespace kernlet::cpu
