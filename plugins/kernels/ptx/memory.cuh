// Global loads, cp.async, and programmatic dependent launch (PDL).
#pragma once

#include "core/formats/packed.hpp"

namespace kernlet::ptx {

__device__ __forceinline__ u32 cvta_to_shared(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ uint4* dynamic_shared() {
  extern __shared__ uint4 shared_vectors[];
  return shared_vectors;
}

// Hides from the compiler how a value was computed, so that a loop does not rematerialize it.
__device__ __forceinline__ void keep_in_register(u32& value) { asm volatile("" : "+r"(value)); }
template <class T>
__device__ __forceinline__ void keep_in_register(const T*& pointer) {
  asm volatile("" : "+l"(pointer));
}

// One step of a binary search, as setp and a predicated add. The same in C++ costs a third instruction, a select.
__device__ __forceinline__ void add_if_above(u32& offset, u32 amount, float value, float boundary) {
  asm("{ .reg .pred p; setp.gt.f32 p, %2, %3; @p add.u32 %0, %0, %1; }"
      : "+r"(offset)
      : "r"(amount), "f"(value), "f"(boundary));
}

// A predicated load of 16 bytes, which gives zeros unless `valid`. The load is volatile and so stays below
// griddep_wait: use it for data that the previous kernel may have written.
__device__ __forceinline__ uint4 ld_global_v4_or_zero(const void* from, bool valid) {
  uint4 value{};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
               : "l"(from), "r"(static_cast<u32>(valid)));
  return value;
}

// ld_global_v4_or_zero for one word or one byte.
__device__ __forceinline__ u32 ld_global_or_zero(const u32* from, bool valid) {
  u32 value = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u32 %0, [%1]; }"
               : "+r"(value)
               : "l"(from), "r"(static_cast<u32>(valid)));
  return value;
}
__device__ __forceinline__ u32 ld_global_or_zero(const u8* from, bool valid) {
  u32 value = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u8 %0, [%1]; }"
               : "+r"(value)
               : "l"(from), "r"(static_cast<u32>(valid)));
  return value;
}

// A predicated store. The same in C++ becomes a branch around the address's arithmetic.
__device__ __forceinline__ void st_global_if(u32* to, u32 value, bool valid) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u32 [%0], %1; }" ::"l"(to), "r"(value),
               "r"(static_cast<u32>(valid))
               : "memory");
}
__device__ __forceinline__ void st_global_if(u64* to, u64 value, bool valid) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u64 [%0], %1; }" ::"l"(to), "l"(value),
               "r"(static_cast<u32>(valid))
               : "memory");
}

// A predicated load of 16 bytes of shared memory, which leaves `value` as it is unless `valid`.
__device__ __forceinline__ void ld_shared_v4_if(uint4& value, const void* from, bool valid) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.shared.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
               : "r"(cvta_to_shared(from)), "r"(static_cast<u32>(valid)));
}

#if __CUDA_ARCH__ >= 750
#define KL_LD_GLOBAL_128B "ld.global.L2::128B"
#else
#define KL_LD_GLOBAL_128B "ld.global"
#endif

// A load that is issued where it stands, to hide its latency. The compiler would sink a plain load to its first use.
__device__ __forceinline__ u32 ld_global_early(const u32* from) {
  u32 value;
  asm volatile(KL_LD_GLOBAL_128B ".u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}
__device__ __forceinline__ u32 ld_global_early(const u16* from) {
  u32 value;
  asm volatile(KL_LD_GLOBAL_128B ".u16 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}
__device__ __forceinline__ u32 ld_global_early(const u8* from) {
  u32 value;
  asm volatile(KL_LD_GLOBAL_128B ".u8 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

// Loads the first `bytes` of 16 at any alignment, and fills the rest with zeros.
__device__ __noinline__ inline uint4 load_bytes(const u8* from, int bytes) {
  const auto chunk = Packed<16>::load(from, bytes);
  return {chunk.words[0], chunk.words[1], chunk.words[2], chunk.words[3]};
}

// load_bytes for an aligned address. It is fast where `bytes` is 0 or 16.
__device__ __forceinline__ uint4 load_up_to_16(const u8* from, int bytes) {
  return bytes % 16 != 0 ? load_bytes(from, bytes) : ld_global_v4_or_zero(from, bytes == 16);
}

__device__ __forceinline__ void st_shared_v4(u32 to, const uint4& value) {
  *static_cast<uint4*>(__cvta_shared_to_generic(to)) = value;
}

// Copies 16 bytes from global memory to a shared address, or zeros unless `valid`.
__device__ __forceinline__ void cp_async_cg_16(u32 to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0)
               : "memory");
}

// The same for any GPU. Without cp.async the copy is synchronous.
template <class Arch>
__device__ __forceinline__ void cp_async_cg_16(uint4* to, const void* from, bool valid) {
  if constexpr (Arch::kAsyncCopy) {
    cp_async_cg_16(cvta_to_shared(to), from, valid);
  } else {
    *to = valid ? __ldg(static_cast<const uint4*>(from)) : uint4{};
  }
}

// The L2 cache policy for data that is read once. It lets a stream of weights run up to a tenth faster.
__device__ __forceinline__ u64 createpolicy_evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

#if __CUDA_ARCH__ >= 750
#define KL_LD_GLOBAL_STREAM "ld.global.L1::no_allocate.L2::128B"
#else
#define KL_LD_GLOBAL_STREAM "ld.global.cg"
#endif

// A predicated load of 16 bytes of weights, which pass by the L1 cache. It leaves `value` as it is unless `valid`. Only
// Ampere and later have the policy.
template <bool kEvictsFirst = false>
__device__ __forceinline__ void ld_global_stream_if(uint4& value, const void* from, bool valid) {
  if constexpr (kEvictsFirst) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %5, 0; "
        "@p ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %6; }"
        : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
        : "l"(from), "r"(static_cast<u32>(valid)), "l"(createpolicy_evict_first()));
  } else {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p " KL_LD_GLOBAL_STREAM ".v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
                 : "l"(from), "r"(static_cast<u32>(valid)));
  }
}
#undef KL_LD_GLOBAL_STREAM

// With a cache policy, ptxas 13.0 gives LDGSTS a wrong descriptor if it can add a uniform register to the shared
// address, and the kernel traps. It cannot after this product, since it does not know that every grid is one block
// high.
__device__ __forceinline__ u32 opaque_chunk_address(const void* chunk) { return cvta_to_shared(chunk) * gridDim.y; }

// cp_async_cg_16 for data that is read once.
template <class Arch>
__device__ __forceinline__ void cp_async_16_once(uint4* to, const void* from, bool valid) {
  if constexpr (Arch::kAsyncCopy) {
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(opaque_chunk_address(to)),
        "l"(from), "r"(valid ? 16 : 0), "l"(createpolicy_evict_first())
        : "memory");
  } else {
    cp_async_cg_16<Arch>(to, from, valid);
  }
}

// The same for the first chunk of each of kLines lines of 128 bytes. It skips those that lie past `chunks`.
template <class Arch, int kLines>
__device__ __forceinline__ void cp_async_lines_once(void* to, const u8* from, int chunks) {
#pragma unroll
  for (int line = 0; line < kLines; ++line) {
    if constexpr (Arch::kAsyncCopy) {
      asm volatile(
          "{ .reg .pred p; setp.gt.s32 p, %2, %3; "
          "@p cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %4; }" ::"r"(opaque_chunk_address(to) +
                                                                                             128 * line),
          "l"(from + 128 * line), "r"(chunks), "r"(8 * line), "l"(createpolicy_evict_first())
          : "memory");
    } else if (chunks > 8 * line) {
      static_cast<uint4*>(to)[8 * line] = __ldg(reinterpret_cast<const uint4*>(from) + 8 * line);
    }
  }
}

__device__ __forceinline__ void prefetch_l1(const void* at) { asm volatile("prefetch.global.L1 [%0];" ::"l"(at)); }

__device__ __forceinline__ void prefetch_l2(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// Copies the first `bytes` of 16 and fills the rest with zeros. Unless `bytes` is 0, all 16 must lie in the allocation.
__device__ __forceinline__ void cp_async_cg_partial(void* to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(cvta_to_shared(to)), "l"(from), "r"(bytes)
               : "memory");
}

// A slow, synchronous cp_async_cg_partial, for 16 bytes that may cross the end of the allocation.
__device__ __forceinline__ void copy_tail_bytes(void* to, const u8* from, int bytes) {
#pragma unroll 1
  for (int i = 0; i < 16; ++i) static_cast<u8*>(to)[i] = i < bytes ? from[i] : 0;
}

// cp_async_cg_16 through the L1 cache, for data that the block's other warps may read too.
template <class Arch>
__device__ __forceinline__ void cp_async_ca_16(void* to, const void* from, bool valid) {
  if constexpr (Arch::kAsyncCopy) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(cvta_to_shared(to)), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
  } else {
    *static_cast<uint4*>(to) = ld_global_v4_or_zero(from, valid);
  }
}

// Copies 4 bytes from global to shared memory, or zeros unless `valid`.
template <class Arch>
__device__ __forceinline__ void cp_async_ca_4(u32* to, const void* from, bool valid) {
  if constexpr (Arch::kAsyncCopy) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(cvta_to_shared(to)), "l"(from), "r"(valid ? 4 : 0)
                 : "memory");
  } else {
    *to = valid ? __ldg(static_cast<const u32*>(from)) : 0;
  }
}

// Closes a group of this thread's copies.
template <class Arch>
__device__ __forceinline__ void cp_async_commit_group() {
  if constexpr (Arch::kAsyncCopy) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most kPending of this thread's groups are unfinished.
template <class Arch, int kPending>
__device__ __forceinline__ void cp_async_wait_group() {
  if constexpr (Arch::kAsyncCopy) asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Prefetches the aligned 16-byte chunks of a range into the L2 cache. Before Hopper it does nothing.
template <class Arch>
__device__ __forceinline__ void cp_async_bulk_prefetch_l2(const u8* from, i64 bytes) {
  if constexpr (Arch::kBulkCopy) {
    const int skipped = static_cast<int>(-reinterpret_cast<u64>(from) % 16);
    if (bytes - skipped < 16) return;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from + skipped),
                 "r"(static_cast<u32>(bytes - skipped) & ~15U));
  }
}

// PDL: waits until the stream's earlier kernels have ended and their writes are visible, and then lets the next kernel
// launch. In that order at most two kernels overlap.
template <class Arch>
__device__ __forceinline__ void griddep_wait() {
  if constexpr (Arch::kDependentLaunch) {
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
  }
}

// PDL for a short kernel, in the other order: the next kernel may launch before the earlier ones have ended, and fetch
// its weights meanwhile. It still waits for them, since this one does.
template <class Arch>
__device__ __forceinline__ void griddep_launch_and_wait() {
  if constexpr (Arch::kDependentLaunch) {
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
  }
}

}  // namespace kernlet::ptx
