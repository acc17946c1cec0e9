// The frequencies of a brick's symbols, as the encoder and the decoder keep them in shared memory.
#pragma once

#include "plugins/families/compress/kernels/brick_warp.cuh"

namespace kernlet::compressed {

using kernels::ThreadRans, kernels::ThreadResidual;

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

// What rANS needs to take a symbol of one context. A slot's symbol is found by its cell.
struct ContextTable {
  u8 symbols[kCells];
  short starts[kSymbols];
  short missing_slots[kSymbols + 2];  // The frequency less kSlots. Two spare ones stagger the banks.
};

struct SymbolTables {
  ContextTable contexts[kContexts];
  u32 least[kSymbols];  // Each symbol's least folded error, before the shift.

  __device__ __forceinline__ void fill(int threads) {
    if (threadIdx.x < kSymbols) least[threadIdx.x] = ThreadResidual::least_below_whole(threadIdx.x, {});
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i < kContexts * kSymbols; i += threads) {
      ContextTable& table = contexts[i / kSymbols];
      const int symbol = i % kSymbols;
      const u32 span = span_of(i / kSymbols, symbol);
      table.starts[symbol] = static_cast<short>(span % kSlots);
      table.missing_slots[symbol] = static_cast<short>(ThreadRans::frequency_of(span) - kSlots);
      for_each_cell(span, [&](int cell) { table.symbols[cell] = symbol; });
    }
  }
};

}  // namespace kernlet::compressed
