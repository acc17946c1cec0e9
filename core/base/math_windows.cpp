// MinGW's fma and fmaf round several times, which would change the bytes of a compressed stream. These replace them.
#ifdef _WIN32
#include <cmath>
#include <cstdint>

#include "core/base/fused_multiply_add.hpp"

extern "C" float fmaf(float a, float b, float c) { return kernlet::fused_through<double, uint64_t>(a, b, c); }
extern "C" double fma(double a, double b, double c) { return kernlet::fused_through<__float128, __uint128_t>(a, b, c); }
#endif
