// All that the kernels' bodies use and that is not itself a template over the vector layer.
//
// A variant's file includes this, and then the bodies between KL_BEGIN_TARGET and KL_END_TARGET. A flag for the whole
// file would also cover the inline functions that it shares with others, and the linker might keep those copies for
// every processor.
#pragma once

#include <array>
#include <utility>

#include "core/cpu/prefetch.hpp"
#include "core/cpu/quantize/nibble_order.hpp"
#include "core/cpu/variants/variant.hpp"
#include "core/formats/formats.hpp"

#if defined(__x86_64__)
// GCC 12 takes the lanes that an intrinsic leaves undefined for a mistake.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define KL_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define KL_BEGIN_TARGET(names) KL_PRAGMA(clang attribute push(__attribute__((target(names))), apply_to = function))
#define KL_END_TARGET KL_PRAGMA(clang attribute pop)
#else
#define KL_BEGIN_TARGET(names) KL_PRAGMA(GCC push_options) KL_PRAGMA(GCC target(names))
#define KL_END_TARGET KL_PRAGMA(GCC pop_options)
#endif

// Unrolls a loop over registers.
#define KL_EACH KL_PRAGMA(GCC unroll 16)

// Picks lanes from two vectors of integers.
#if defined(__clang__)
#define KL_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define KL_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, std::remove_cvref_t<decltype(a)>{__VA_ARGS__})
#endif
