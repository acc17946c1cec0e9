// The subcommands. Each prints its result and gives the exit code, or throws.
#pragma once

#include <string>
#include <vector>

#include "core/base/client.hpp"

namespace kernlet::cli {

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

  std::optional<Shape> shape;
  std::optional<double> bound;
  uint32_t bound_flags = 0;
  std::optional<double> fill;
  std::optional<std::pair<int64_t, std::optional<int64_t>>> range;  // With no stop, to the end.
  bool npy = false;
  std::string mode;

  bool check = false;
  std::vector<std::string> gpus;
  std::string driver;

  bool quick = false;
  bool large = false;
  std::string family;
  std::vector<Shape> shapes;
  std::vector<int64_t> tokens;
  bool every_kernel = false;
  std::vector<std::string> fields;
  std::vector<int64_t> sizes;
};

// kl_describe_coverage.
std::string coverage_of(const std::string& gpus, const std::string& driver);

int doctor(const Options& options);
int demo(const Options& options);
int selftest(const Options& options);
int bench(const Options& options);
int inspect(const Options& options);
int quantize(const Options& options);
int dequantize(const Options& options);
int matmul(const Options& options);
int compress(const Options& options);
int decompress(const Options& options);

}  // namespace kernlet::cli
