// The subcommands. Each prints its result and gives the exit code, or throws.
#pragma once

#include <string>
#include <vector>

#include "core/client/quantized.hpp"

namespace kernlet::cli {

// Of a sparse product's operands: a floating-point type, or else the bits of two integers.
struct SparseTypes {
  int32_t float_dtype = 0;
  int32_t sparse_bits = 0;
  int32_t dense_bits = 0;

  [[nodiscard]] int32_t dtype_for(int32_t bits) const {
    return float_dtype != 0 ? float_dtype : bits > 8 ? KL_I16 : bits > 4 ? KL_I8 : KL_I4;
  }
};

// Everything that the command line can say. Each subcommand reads its own part.
struct Options {
  ContextChoice context;
  bool json = false;

  std::string input;
  std::string output;
  bool force = false;
  std::string weights;
  std::string tensor;
  std::string bias;
  int32_t dtype = 0;
  Encoding encoding = {.format = ""};
  std::vector<std::string> include;
  std::vector<std::string> exclude;
  bool no_search = false;
  std::string imatrix;
  std::string calibration;
  std::string model;
  int64_t calibration_tokens = int64_t{128} * 2048;
  int64_t size = 0;
  double bits = 0;
  std::string chart;

  std::optional<Shape> shape;
  std::optional<double> bound;
  uint32_t bound_flags = 0;
  std::optional<double> fill;
  std::optional<std::pair<int64_t, std::optional<int64_t>>> range;  // With no stop, to the end.
  std::vector<std::pair<int64_t, std::optional<int64_t>>> box;
  std::string level = "fast";
  bool npy = false;
  std::string mode;

  bool check = false;
  bool warm = false;
  std::vector<std::string> gpus;
  std::string driver;

  bool quick = false;
  bool large = false;
  std::string family;
  std::vector<Shape> shapes;
  std::vector<int64_t> tokens;
  bool every_kernel = false;
  double seconds = 60;
  std::vector<std::string> fields;
  std::vector<int64_t> sizes;

  std::vector<SparseTypes> sparse_types;
  std::vector<int32_t> vector_lengths;
  std::vector<int64_t> lengths;
  std::vector<double> sparsities;
  bool csv = false;

  std::string scalars;
  std::vector<std::string> curves;
  std::string group = "g1";
  std::string point_encoding = "gnark";
  bool trusted = false;
  std::vector<int64_t> terms;
  int64_t batch = 1;
};

// kl_describe_coverage.
std::string coverage_of(const std::string& gpus, const std::string& driver);

// The arguments are UTF-8. Gives the exit code.
int run_command(int argc, char** argv);

int doctor(const Options& options);
int demo(const Options& options);
int selftest(const Options& options);
int bench(const Options& options);
int tune(const Options& options);
int inspect(const Options& options);
int quantize(const Options& options);
int dequantize(const Options& options);
int matmul(const Options& options);
int spmm(const Options& options);
int compress(const Options& options);
int decompress(const Options& options);
int msm(const Options& options);

}  // namespace kernlet::cli
