#include "core/api/plans.hpp"

namespace kernlet {
namespace {

// `pointer` is inside the arguments' bytes.
void note_address(PlanArguments& kept, std::string name, void* const& pointer) {
  const size_t at = reinterpret_cast<const std::byte*>(&pointer) - kept.bytes.data();
  kept.addresses.push_back({std::move(name), at, reinterpret_cast<uintptr_t>(pointer) % Recording::kKeptAlignment});
}

void note_tensor(PlanArguments& kept, const std::string& name, const std::byte* place) {
  const auto& tensor = *reinterpret_cast<const kl_tensor*>(place);
  if (tensor.dtype != 0) note_address(kept, name, tensor.data);
}

void note_quantized(PlanArguments& kept, const std::string& name, std::byte* place) {
  auto& q = *reinterpret_cast<kl_quantized*>(place);
  if (q.format == KL_FORMAT_DENSE) {
    note_tensor(kept, name, reinterpret_cast<const std::byte*>(&q.view));
    return;
  }
  for (int role = 0; role < KL_MAX_PARTS; ++role) {
    if (q.parts[role].bytes == 0) {
      q.parts[role].data = nullptr;
    } else {
      note_address(kept, formatted("{}.{}", name, part_name(role)), q.parts[role].data);
    }
  }
}

}  // namespace

CopyOfArgument keep(PlanArguments& kept, const Argument& argument) {
  using Kind = Argument::Kind;
  if (argument.data == nullptr || argument.count <= 0) return {CopyOfArgument::kNull};
  const size_t first = kept.bytes.size();
  if (std::string_view(argument.name) == "options") kept.options_at = first;
  const auto* given = static_cast<const std::byte*>(argument.data);
  const bool has_size = argument.kind == Kind::kQuantized || argument.kind == Kind::kGrowable;
  const auto size_at = [](const std::byte* head) { return *reinterpret_cast<const uint32_t*>(head); };
  const size_t stride = has_size ? size_at(given) : argument.bytes;

  for (int64_t i = 0; i < argument.count; ++i, given += stride) {
    const std::string name = argument.count == 1 ? argument.name : formatted("{}[{}]", argument.name, i);
    kept.bytes.resize(kept.bytes.size() + argument.bytes);
    std::byte* copy = &kept.bytes[kept.bytes.size() - argument.bytes];
    if (has_size) {
      if (size_at(given) != stride) fail(KL_INVALID, "{}.size is {}; expected {}", name, size_at(given), stride);
      const auto size = static_cast<uint32_t>(argument.bytes);
      read_growable(name.c_str(), given, copy, size, ~0U);  // The operation checks the flags.
      std::memcpy(copy, &size, sizeof(size));
    } else {
      std::memcpy(copy, given, argument.bytes);
    }
    if (argument.kind == Kind::kTensor) note_tensor(kept, name, copy);
    if (argument.kind == Kind::kQuantized) note_quantized(kept, name, copy);
    for (const TensorField& field : argument.fields)
      note_tensor(kept, formatted("{}.{}", name, field.name), copy + field.offset);
  }
  return {first};
}

void PlanRequest::fulfil(const Provider& provider, PlanArguments arguments, Plan::Operation operation) const {
  *plan =
      reinterpret_cast<kl_plan*>(new Plan(function, context_of(context), provider, read_struct("plan_options", options),
                                          std::move(arguments), std::move(operation)));
}

}  // namespace kernlet

using namespace kernlet;

kl_status kl_plan_launch(kl_plan* plan, void* const* addresses, int64_t count, const kl_call* call) {
  return guarded(__func__, [&] { plan_of(plan).launch(addresses, count, read_call(call), {}); });
}

kl_status kl_plan_scratch(kl_plan* plan, uint64_t* bytes) {
  return guarded(__func__, [&] { required("bytes", bytes) = plan_of(plan).scratch_bytes(); });
}

kl_status kl_plan_describe(kl_plan* plan, char* json, uint64_t capacity, uint64_t* needed) {
  return guarded(__func__, [&] { give_text(plan_of(plan).describe(), json, capacity, needed); });
}

kl_status kl_plan_destroy(kl_plan* plan) {
  delete reinterpret_cast<Plan*>(plan);
  return KL_OK;
}
