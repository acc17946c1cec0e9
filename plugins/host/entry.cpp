// The plugin's table. No exception passes it.
#include <algorithm>
#include <functional>
#include <memory>
#include <utility>

#include "plugins/host/operations.hpp"

namespace kernlet::plugin {
namespace {

constexpr const Operation* kOperations[] = {&kQuantize,   &kSetTable,   &kFindLargest, &kSumScales,
                                            &kNestScales, &kDequantize, &kMatmul};

constexpr const char* kNewerCore = "the call uses a feature that is newer than the plugin; install a newer plugin";

template <class Body>
kl_status guarded(const kl_host& host, const Body& body) noexcept {
  try {
    body();
    return KL_OK;
  } catch (const Failure& failure) {
    host.set_error(host.self, failure.message.c_str());
    return failure.status;
  } catch (const std::exception& error) {
    host.set_error(host.self, error.what());
    return KL_INTERNAL;
  }
}

Backend& backend_of(void* state) { return *static_cast<Backend*>(state); }

template <const Operation* kOperation>
kl_status plan(void* state, const kl_job* job, kl_plan* plan) {
  const Operation& operation = *kOperation;
  return guarded(backend_of(state).host(), [&] {
    const Job checked(*job, operation.operand_count);
    plan->kernel = operation.choose(backend_of(state), checked);
    if (operation.scratch != nullptr) plan->scratch_bytes = operation.scratch(backend_of(state), checked, plan->kernel);
  });
}

template <const Operation* kOperation>
kl_status run(void* state, const kl_job* job, const kl_plan* plan) {
  const Operation& operation = *kOperation;
  return guarded(backend_of(state).host(),
                 [&] { operation.run(backend_of(state), Job(*job, operation.operand_count), plan->kernel); });
}

template <size_t... kIndex>
const kl_operation* find_among(const char* name, std::index_sequence<kIndex...> /*all*/) {
  static constexpr kl_operation kTables[] = {
      {sizeof(kl_operation), 0, plan<kOperations[kIndex]>, run<kOperations[kIndex]>}...};
  for (size_t index = 0; index < std::size(kOperations); ++index) {
    if (std::strcmp(kOperations[index]->name, name) == 0) return &kTables[index];
  }
  return nullptr;
}

kl_status open(const kl_host* host, void** state) {
  return guarded(*host, [&] {
    auto backend = std::make_unique<Backend>(*host);
    backend->load(0);  // The driver loads lazily, and would otherwise reject the code only at the first call.
    *state = backend.release();
  });
}

const char* describe_kernel(void* state, uint32_t index, const char** operation) {
  const auto& rows = backend_of(state).rows();
  if (index >= rows.size()) return nullptr;
  *operation = rows[index]->operation;
  return rows[index]->name;
}

kl_status warm(void* state, const char* operation) {
  Backend& backend = backend_of(state);
  return guarded(backend.host(), [&] {
    for (uint32_t kernel = 0; kernel < backend.rows().size(); ++kernel) {
      if (operation == nullptr || std::strcmp(backend.rows()[kernel]->operation, operation) == 0) backend.load(kernel);
    }
  });
}

constexpr kl_plugin kTable = {
    .size = sizeof(kl_plugin),
    .abi = KL_PLUGIN_ABI,
    .open = open,
    .close = [](void* state) { delete &backend_of(state); },
    .find_operation =
        [](void*, const char* name) { return find_among(name, std::make_index_sequence<std::size(kOperations)>()); },
    .describe_kernel = describe_kernel,
    .warm = warm,
};

}  // namespace

Job::Job(const kl_job& job, uint32_t operand_count) : job_(job) {
  if (job.operand_count != operand_count || job.options != nullptr) throw Failure{KL_UNSUPPORTED, kNewerCore};
}

const kl_quantized& Job::quantized(int index) const {
  const auto& q = *static_cast<const kl_quantized*>(job_.operands[index]);
  const auto* bytes = reinterpret_cast<const unsigned char*>(&q);
  const bool has_newer_fields = q.size > sizeof(q) && std::any_of(bytes + sizeof(q), bytes + q.size, std::identity());
  if ((q.flags & ~u32{kEveryFlag}) != 0 || has_newer_fields) throw Failure{KL_UNSUPPORTED, kNewerCore};
  return q;
}

}  // namespace kernlet::plugin

const kl_plugin* kl_plugin_entry(uint32_t core_abi) {
  return core_abi == KL_PLUGIN_ABI ? &kernlet::plugin::kTable : nullptr;
}
