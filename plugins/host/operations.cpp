#include "plugins/host/operations.hpp"

namespace kernlet::plugin {

bool Wanted::allows(const KernelInfo& kernel) const {
  if (dtype != 0 && (kernel.dtype != 0 ? kernel.dtype != dtype : !is_float_dtype(dtype))) return false;
  if (format != 0 && (kernel.formats >> format & 1) == 0) return false;
  const auto is = [](const char* given, const char* own) { return given == nullptr || std::strcmp(given, own) == 0; };
  return (is(forced.kernel, kernel.name) || is(forced.kernel, kernel.function)) && is(forced.tile, kernel.tile_name);
}

Failure Wanted::refusal() const {
  if (forced.kernel == nullptr && forced.tile == nullptr)
    return {KL_UNSUPPORTED, "it has no " + std::string(operation) + " kernel for this format, type and shape"};
  std::string subject = forced.kernel != nullptr ? forced.kernel : operation;
  if (forced.tile != nullptr) subject += " with the tile " + std::string(forced.tile);
  return {KL_UNSUPPORTED, subject + " cannot take operands of this type, shape or alignment"};
}

uint32_t choose_kernel(const Backend& backend, const Wanted& wanted) {
  return choose_kernel(backend, wanted, [](const KernelInfo&) { return std::optional(0); });
}

}  // namespace kernlet::plugin
