// A parameter with its optimizer's state, on the host.
#pragma once

#include <functional>

#include "core/check/random.hpp"

namespace kernlet::check {

struct HostParameter {
  // The tensors of kl_parameter, in its order. One that the rule lacks has type 0.
  enum Role : uint8_t { kValues, kGradient, kFirst, kFirstScales, kSecond, kSecondScales, kRoles };

  HostParameter(Random& random, int32_t dtype, int64_t count, int64_t rule, bool is_coded = true);

  // From docs/reference/optimizer-state.md's definition of the maps, and not from the backends' tables.
  [[nodiscard]] double moment(Role role, int64_t index) const;
  [[nodiscard]] kl_parameter view() const;

  std::vector<HostArray> arrays;
};

// `tensor_of` gives the tensor of each role that `like` has.
kl_parameter parameter_of(const HostParameter& like, const std::function<kl_tensor(size_t role)>& tensor_of);

kl_optimize_options usual_options(int64_t rule);

}  // namespace kernlet::check
