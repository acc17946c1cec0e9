// Fetches memory before the kernels need it.
#pragma once

#include <cstdint>

namespace kernlet::cpu {

constexpr int64_t kLineBytes = 64;

[[gnu::always_inline]] inline void prefetch_bytes(const uint8_t* from, int64_t count) {
#pragma GCC unroll 1
  for (int64_t at = 0; at < count; at += kLineBytes) __builtin_prefetch(from + at);
}

// The line may lie past the array, so this forms no pointer into it.
[[gnu::always_inline]] inline void prefetch_at(const void* from, uintptr_t bytes_on) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + bytes_on));
}

// For weights that are read once, in order. A core gets a third more from memory if it asks for several pages at once.
// So while it reads four pages, it fetches the next four side by side into the L2 cache. With AVX-512 it also pays to
// bring the nearest lines on from there. Call this at least once for every kPrefetchStep bytes.
constexpr int kPrefetchStep = 256;

template <int kVectorBytes>
[[gnu::always_inline]] inline void prefetch_after(const void* reading) {
  constexpr uintptr_t kNear = 1024;
  constexpr uintptr_t kPage = 4096;
  constexpr uintptr_t kPages = kPrefetchStep / kLineBytes;
  const auto at = reinterpret_cast<uintptr_t>(reading);
  const uintptr_t inside = at % (kPages * kPage);
  const uintptr_t line = at - inside + kPages * kPage + inside / kPages;
  if constexpr (kVectorBytes == kLineBytes) {
    for (uintptr_t on = 0; on < kPrefetchStep; on += kLineBytes) prefetch_at(reading, kNear + on);
  }
  for (uintptr_t page = 0; page < kPages; ++page)
    __builtin_prefetch(reinterpret_cast<const void*>(line + page * kPage), 0, 2);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace kernlet::cpu
