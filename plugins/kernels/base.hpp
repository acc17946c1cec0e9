// What the kernels of every family share. Like every .hpp here, host code and device code both read it.
#pragma once

#include "core/formats/numbers.hpp"

namespace kernlet::kernels {

constexpr int kWarpSize = 32;

template <class A, class B>
constexpr bool kIsSame = false;
template <class A>
constexpr bool kIsSame<A, A> = true;
template <class A, class... Others>
constexpr bool kIsOneOf = (kIsSame<A, Others> || ...);

// These stand for a format where the weights are plain values: [rows, columns], or [columns, rows].
struct Dense {};
struct Transposed {};

// kl_report, which device code cannot include.
struct Report {
  static constexpr int kBadData = 5;
  enum Cause : u16 { kNotFinite = 1, kTooLarge, kBadTable, kBadIndex, kBadOrder, kBadCounts, kFirstOfAddon = 256 };
  int status;
  int cause;
  u64 position;
};

}  // namespace kernlet::kernels
