// What nvcc and NVRTC predefine, declared so that clang-tidy can read the kernels with no toolkit.
#pragma once
#pragma clang system_header

#define __CUDACC__ 1
#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define __forceinline__ inline
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))

#include <__clang_cuda_builtin_vars.h>

// clang-format off
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(8) int2 { int x, y; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

template <class T> __device__ T min(T, T);
template <class T> __device__ T max(T, T);
template <class T> __device__ T __ldg(const T*);
template <class T> __device__ T __ldcg(const T*);
template <class T> __device__ T __shfl_sync(unsigned, T, int, int = 32);
template <class T> __device__ T __shfl_xor_sync(unsigned, T, int);
template <class T> __device__ T __shfl_up_sync(unsigned, T, int);
template <class T> __device__ T atomicOr(T*, T);
template <class T> __device__ T atomicAdd(T*, T);
template <class T> __device__ T atomicExch(T*, T);
template <class T> __device__ T atomicMax(T*, T);
template <class T> __device__ T atomicMin(T*, T);
template <class T> __device__ T __reduce_add_sync(unsigned, T);
template <class T> __device__ T __reduce_max_sync(unsigned, T);
template <class T> __device__ T __reduce_or_sync(unsigned, T);
// clang-format on
__device__ void __threadfence();
__device__ void __threadfence_system();
__device__ float __saturatef(float);
__device__ void __stwb(uint4*, uint4);
__device__ unsigned __byte_perm(unsigned, unsigned, unsigned);
__host__ __device__ float fabsf(float);
__host__ __device__ double fabs(double);
__host__ __device__ float __fdiv_rn(float, float);
__host__ __device__ float __fdividef(float, float);
__device__ unsigned __ballot_sync(unsigned, bool);
__device__ int __all_sync(unsigned, int);
__device__ int __any_sync(unsigned, int);
__device__ int __all_sync(unsigned, bool);
__device__ int __any_sync(unsigned, bool);
__device__ unsigned __match_any_sync(unsigned, unsigned);
__attribute__((const)) __device__ unsigned __isGlobal(const void*);
__device__ int __ffsll(long long);
__device__ void* memcpy(void*, const void*, unsigned long);
__device__ void* memset(void*, int, unsigned long);
__device__ unsigned __activemask();
__device__ void __syncwarp();
__device__ int __syncthreads_count(int);
__device__ int __syncthreads_or(int);
__device__ int __popc(unsigned);
__device__ unsigned __umulhi(unsigned, unsigned);
__device__ unsigned __funnelshift_r(unsigned, unsigned, unsigned);
__device__ int __ffs(unsigned);
__device__ unsigned __dp4a(unsigned, unsigned, unsigned);
__device__ int __dp4a(int, int, int);
__device__ unsigned long __cvta_generic_to_shared(const void*);
__device__ void* __cvta_shared_to_generic(unsigned long);
__device__ float fmaf(float, float, float);
__host__ __device__ float fminf(float, float);
__device__ float fmaxf(float, float);
__device__ float __expf(float);
__host__ __device__ float expf(float);
__host__ __device__ float erfcf(float);
__host__ __device__ float exp2f(float);
__host__ __device__ float expm1f(float);
__host__ __device__ float logf(float);
__host__ __device__ float log1pf(float);
__host__ __device__ float sqrtf(float);
__host__ __device__ float tanhf(float);
__device__ float rintf(float);
__device__ float rsqrtf(float);
__device__ float __cosf(float);
__device__ float __sinf(float);
__device__ int __float2int_rn(float);
__host__ __device__ unsigned __float_as_uint(float);
__host__ __device__ float __uint_as_float(unsigned);
__host__ __device__ float __fmul_rn(float, float);
__device__ float __fmul_rz(float, float);
__host__ __device__ float __fadd_rn(float, float);
__host__ __device__ float __frcp_rn(float);
__host__ __device__ float __fsqrt_rn(float);
__device__ unsigned __funnelshift_l(unsigned, unsigned, unsigned);
__device__ unsigned __funnelshift_lc(unsigned, unsigned, unsigned);
__device__ int __clz(unsigned);
__device__ int __clzll(unsigned long long);
__host__ __device__ long long __double_as_longlong(double);
__host__ __device__ double __longlong_as_double(unsigned long long);
__host__ __device__ double __dmul_rn(double, double);
__host__ __device__ double __dadd_rn(double, double);
__host__ __device__ double __drcp_rn(double);
__host__ __device__ double __dsqrt_rn(double);
__host__ __device__ float __fmaf_rn(float, float, float);
__host__ __device__ double __fma_rn(double, double, double);
