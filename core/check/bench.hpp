// Speed, measured as docs/performance.md describes. Every timed result is also checked.
#pragma once

#include <functional>
#include <optional>

#include "core/check/session.hpp"

namespace kernlet::check {

struct MatmulProblem {
  int64_t rows = 0;
  int64_t columns = 0;
  std::vector<int64_t> tokens;
  int32_t dtype = KL_BF16;
  Encoding encoding;
  bool every_kernel = false;  // Besides the backend's own choice.
};

struct MatmulTiming {
  int64_t tokens = 0;
  std::string kernel;  // Empty for the backend's own choice.
  double alone_seconds = 0;
  double chained_seconds = 0;
  uint64_t weight_bytes = 0;
  double error = 0;  // Relative, against float64, on a sample of the rows.
};

std::vector<MatmulTiming> bench_matmul(const Session& session, const MatmulProblem& problem);

// In bytes read and written a second.
struct CodecRates {
  double quantize = 0;
  double dequantize = 0;
};

CodecRates bench_codec(const Session& session, int32_t dtype, const Shape& shape, const Encoding& encoding);

// The device's ceiling: bytes read and written a second by a plain copy.
double bench_copy(const Session& session);

// From a ready driver context to the first product on the host: finding and loading the plugin, staging, the kernel.
// It must come before any other use of a GPU in the process. Nothing if `device` does not lead to a GPU.
std::optional<double> bench_first_result(const std::string& device);

}  // namespace kernlet::check
