// Speed, measured as docs/reference/benchmarks.md describes. Every timed result is also checked.
#pragma once

#include <kernlet/msm.h>

#include <optional>

#include "core/check/session.hpp"
#include "core/check/sparse_data.hpp"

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
  bool rotated_in_full = true;  // If not, too few copies of the weights fit to be sure that no cache served them.
  double error = 0;             // Relative, against float64, on a sample of the rows.
};

// What a benchmark may allocate for operands: most of what is free, and no more than the memory limit.
int64_t bench_room(const Session& session);

// Empty if the weights do not fit.
std::vector<MatmulTiming> bench_matmul(const Session& session, const MatmulProblem& problem);

// In bytes read and written a second.
struct CodecRates {
  std::optional<double> quantize;  // Nothing if the backend has no encoder for it.
  double dequantize = 0;
};

// The operands take at most `codec_bytes`.
int64_t codec_bytes(int32_t dtype, const Shape& shape);
CodecRates bench_codec(const Session& session, int32_t dtype, const Shape& shape, const Encoding& encoding);

struct CompressorProblem {
  HostArray period;  // Repeated to fill the array.
  int64_t bytes = 0;
  std::optional<double> fill = {};
  uint32_t flags = 0;  // KL_COMPRESS_HIGH or 0.
};

// In bytes of the array a second.
struct CompressorRates {
  double compress = 0;
  double compress_with_range = 0;  // The call must find the range first.
  double decompress = 0;
  double ratio = 0;
};

// The bound is 1e-3 of the range. The operands take a little over twice the array's bytes. Small ones are rotated, as
// far as there is room.
CompressorRates bench_compressor(const Session& session, const CompressorProblem& problem);

struct SparseProblem {
  bool is_sampled = false;  // SDDMM.
  int32_t a_dtype = KL_I8;
  int32_t b_dtype = KL_I8;
  int64_t length = 0;
  bool every_kernel = false;
};

struct SparseTiming {
  std::string kernel;
  bool is_chosen;  // By the backend itself.
  double seconds;
};

// With random values, and warm caches. Empty if the operands do not fit.
std::vector<SparseTiming> bench_sparse(const Session& session, const Entries& entries, const SparseProblem& problem);

// The seconds of one step, with 8-bit moments, for that many tensors of that length.
double bench_optimizer(const Session& session, int64_t rule, int32_t dtype, int64_t tensors, int64_t length);

// The device's ceiling: bytes read and written a second by a plain copy.
double bench_copy(const Session& session);

// One pass over a large tensor in host memory, in bytes of it a second.
struct HostRates {
  double upload = 0;  // A plain copy by the driver.
  double download = 0;
  double quantize = 0;
  double dequantize = 0;
  double matmul = 0;  // The tensor is x.
};

HostRates bench_host(const Session& session, bool pinned, int64_t bytes);

// From a ready driver context to the first product on the host: finding and loading the plugin, staging, the kernel.
// It must come before any other use of a GPU in the process. Nothing if `choice` does not lead to a GPU.
std::optional<double> bench_first_result(ContextChoice choice);

struct MsmTiming {
  double seconds;
  bool is_from_host;  // The operands do not fit the device's memory, or its limit.
};

// `rows` sums over the same points, with random scalars. It checks the last sum.
MsmTiming bench_msm(const Session& session, const kl_msm_options& options, int64_t rows, int64_t terms);

}  // namespace kernlet::check
