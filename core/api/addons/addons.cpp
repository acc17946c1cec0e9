#include "core/api/addons/declared.hpp"
#include "core/api/plans.hpp"
#include "core/base/text.hpp"

namespace kernlet {
namespace {

struct FoundOperation {
  const Provider& addon;
  const kl_declaration& declaration;
};

FoundOperation find_operation(kl_context* context, const char* operation) {
  const std::string_view name = &required("operation", operation);
  const size_t dot = name.find('.');
  if (dot == 0 || dot == std::string_view::npos)
    fail(KL_INVALID, "operation is \"{}\"; expected an add-on's name, a dot and the operation's name", name);
  const Provider& addon = context_of(context).addon(name.substr(0, dot));
  const std::span declarations(addon.addon()->operations, addon.addon()->operation_count);
  for (const kl_declaration& each : declarations) {
    if (each.name == name.substr(dot + 1)) return {addon, each};
  }
  std::vector<std::string> names;
  for (const kl_declaration& each : declarations) names.emplace_back(each.name);
  fail(KL_UNSUPPORTED, "operation is \"{}\", but the add-on {} has only {}", name, addon.name(), join(names, ", "));
}

}  // namespace
}  // namespace kernlet

using namespace kernlet;

kl_status kl_addon_open(kl_context* context, const char* name, const kl_addon** addon) {
  return guarded(__func__, [&] {
    const kl_addon* opened = context_of(context).addon(&required("name", name)).addon();
    if (addon != nullptr) *addon = opened;
  });
}

kl_status kl_run(kl_context* context, const char* operation, int64_t count, const kl_tensor* operands,
                 const void* options, const kl_call* call) {
  return guarded(__func__, [&] {
    const FoundOperation found = find_operation(context, operation);
    run_on(found.addon, context_of(context), call,
           [&](Call& current) { run_declared(current, found.declaration, count, operands, options); });
  });
}

kl_status kl_run_scratch(kl_context* context, const char* operation, int64_t count, const kl_tensor* operands,
                         const void* options, uint64_t* bytes) {
  return guarded(__func__, [&] {
    const FoundOperation found = find_operation(context, operation);
    measure_on(found.addon, context_of(context), bytes,
               [&](Call& current) { run_declared(current, found.declaration, count, operands, options); });
  });
}

kl_status kl_run_plan(kl_context* context, const char* operation, int64_t count, const kl_tensor* operands,
                      const void* options, const kl_plan_options* plan_options, kl_plan** plan) {
  const PlanRequest request{__func__, context, plan_options, plan};
  return guarded(request.function, [&] {
    required("plan", plan) = nullptr;
    const FoundOperation found = find_operation(context, operation);
    const kl_declaration* declaration = &found.declaration;
    // A count or options that do not fit are refused before they are copied.
    Call trial(context_of(context), found.addon.backend());
    run_declared(trial, *declaration, count, operands, options);

    PlanArguments kept;
    for (int64_t i = 0; i < count; ++i) keep(kept, argument(declaration->operands[i].name, &operands[i]));
    const CopyOfArgument own_options =
        keep(kept, {"options", options, Argument::Kind::kGrowable, declaration->options_bytes, 1, {}});
    request.fulfil(found.addon, std::move(kept), [=](Call& call, const std::byte* bytes) {
      run_declared(call, *declaration, count, CopyOfArgument{0}.in<kl_tensor>(bytes), own_options.in<void>(bytes));
    });
  });
}
