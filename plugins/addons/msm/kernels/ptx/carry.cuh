// Arithmetic through PTX's carry flag. `_cc` sets the flag, and a `c` after the operation reads it.
#pragma once

#include "core/formats/numbers.hpp"

namespace kernlet::ptx {

#define KL_WITH_CARRY(name, instruction)                                     \
  __device__ __forceinline__ u32 name(u32 a, u32 b) {                        \
    asm volatile(instruction ".u32 %0, %1, %2;" : "=r"(a) : "r"(a), "r"(b)); \
    return a;                                                                \
  }
KL_WITH_CARRY(add_cc, "add.cc")
KL_WITH_CARRY(addc_cc, "addc.cc")
KL_WITH_CARRY(addc, "addc")
KL_WITH_CARRY(sub_cc, "sub.cc")
KL_WITH_CARRY(subc_cc, "subc.cc")
#undef KL_WITH_CARRY

#define KL_PREDICATED(name, instruction)                                                    \
  __device__ __forceinline__ void name(bool adds, u32& a, u32 b) {                          \
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p " instruction ".u32 %0, %0, %1;}" \
                 : "+r"(a)                                                                  \
                 : "r"(b), "r"(u32{adds}));                                                 \
  }
KL_PREDICATED(add_cc_if, "add.cc")
KL_PREDICATED(addc_cc_if, "addc.cc")
#undef KL_PREDICATED

// (high, low) += a b. From Volta on, each pair is one instruction.
__device__ __forceinline__ void mad_wide_cc(u32& low, u32& high, u32 a, u32 b) {
  asm volatile("mad.lo.cc.u32 %0, %2, %3, %0; madc.hi.cc.u32 %1, %2, %3, %1;" : "+r"(low), "+r"(high) : "r"(a), "r"(b));
}

__device__ __forceinline__ void madc_wide_cc(u32& low, u32& high, u32 a, u32 b) {
  asm volatile("madc.lo.cc.u32 %0, %2, %3, %0; madc.hi.cc.u32 %1, %2, %3, %1;"
               : "+r"(low), "+r"(high)
               : "r"(a), "r"(b));
}

}  // namespace kernlet::ptx
