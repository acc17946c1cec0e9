// A driver and its GPUs: this machine's, or those of one that is not at hand.
#pragma once

#include "loader/driver.hpp"

namespace kernlet {

struct Machine {
  std::string driver_path;
  int driver_version = 0;
  std::string driver_problem;
  std::vector<Gpu> gpus;
};

Machine this_machine();

// See kl_describe_coverage. It does not touch the driver.
Machine imagined_machine(std::string_view gpus, std::string_view driver);

// The first release of the driver that supports a CUDA version, as far as is known here.
int driver_release(int cuda_version);

}  // namespace kernlet
