#include "core/check/optimizer_data.hpp"

#include <cmath>

namespace kernlet::check {

HostParameter::HostParameter(Random& random, int32_t dtype, int64_t count, int64_t rule, bool is_coded)
    : arrays{random.normals(dtype, {count}, 0.1F), random.normals(dtype, {count}, 0.01F)} {
  for (const bool exists : {true, rule == KL_RULE_ADAM || rule == KL_RULE_ADAMW}) {
    arrays.emplace_back(exists ? (is_coded ? KL_U8 : KL_F32) : 0, Shape{count});
    arrays.emplace_back(exists && is_coded ? KL_F32 : 0, Shape{divide_up<int64_t>(count, KL_MOMENT_BLOCK)});
  }
}

double HostParameter::moment(Role role, int64_t index) const {
  if (arrays[role].dtype != KL_U8) return arrays[role].dtype == 0 ? 0 : arrays[role].at(index);
  const int code = static_cast<int>(arrays[role].bytes[index]);
  const int rank = role == kFirst ? code - 127 : code;
  const double scale = arrays[role + 1].at(index / KL_MOMENT_BLOCK);
  if (rank == 0 || code == 255) return rank == 0 ? 0 : scale;
  int cell = std::abs(rank) - 1;
  int cells = role == kFirst ? 1 : 2;
  double top = 1e-6;
  for (; cell >= cells; cells *= 2, top *= 10) cell -= cells;
  return std::copysign(top * (0.1 + 0.9 * (cell + 0.5) / cells), rank) * scale;
}

kl_parameter HostParameter::view() const {
  return parameter_of(*this, [&](size_t role) { return arrays[role].tensor(); });
}

kl_parameter parameter_of(const HostParameter& like, const std::function<kl_tensor(size_t role)>& tensor_of) {
  auto parameter = sized<kl_parameter>();
  kl_tensor* tensors[] = {&parameter.values,       &parameter.gradient, &parameter.first,
                          &parameter.first_scales, &parameter.second,   &parameter.second_scales};
  for (size_t role = 0; role < HostParameter::kRoles; ++role) {
    if (like.arrays[role].dtype != 0) *tensors[role] = tensor_of(role);
  }
  return parameter;
}

kl_optimize_options usual_options(int64_t rule) {
  auto options = sized<kl_optimize_options>();
  options.rule = rule;
  options.step = 1;
  options.learning_rate = 0.01;
  options.beta1 = 0.9;
  options.beta2 = 0.99;
  options.epsilon = 1e-8;
  options.weight_decay = 0.5;
  return options;
}

}  // namespace kernlet::check
