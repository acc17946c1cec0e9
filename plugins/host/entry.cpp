// The plugin's table. No exception passes it.
#include <algorithm>
#include <functional>
#include <memory>
#include <utility>

#include "plugins/host/operations.hpp"

namespace kernlet::plugin {
namespace {

// The table's functions are told apart by their index among all families' operations.
constexpr size_t kMostOperations = 32;

const Operation* operation_at(size_t index) {
  for (const auto family : families()) {
    if (index < family().size()) return family()[index];
    index -= family().size();
  }
  return nullptr;
}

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

template <class Struct>
const Struct& known_part_of(const void* given, u32 known_flags) {
  const auto& known = *static_cast<const Struct*>(given);
  const auto* bytes = static_cast<const unsigned char*>(given);
  const bool has_newer_fields =
      known.size > sizeof(known) && std::any_of(bytes + sizeof(known), bytes + known.size, std::identity());
  if ((known.flags & ~known_flags) != 0 || has_newer_fields) throw Failure{KL_UNSUPPORTED, kNewerCore};
  return known;
}

Backend& backend_of(void* state) { return *static_cast<Backend*>(state); }

template <size_t kIndex>
kl_status plan(void* state, const kl_job* job, kl_plan* plan) {
  const Operation& operation = *operation_at(kIndex);
  return guarded(backend_of(state).host(), [&] {
    const Job checked(*job, operation);
    plan->kernel = operation.choose(backend_of(state), checked);
    if (operation.scratch != nullptr) plan->scratch_bytes = operation.scratch(backend_of(state), checked, plan->kernel);
  });
}

template <size_t kIndex>
kl_status run(void* state, const kl_job* job, const kl_plan* plan) {
  const Operation& operation = *operation_at(kIndex);
  return guarded(backend_of(state).host(),
                 [&] { operation.run(backend_of(state), Job(*job, operation), plan->kernel); });
}

template <size_t... kIndex>
const kl_operation* find_among(const char* name, std::index_sequence<kIndex...> /*all*/) {
  static constexpr kl_operation kTables[] = {{sizeof(kl_operation), 0, plan<kIndex>, run<kIndex>}...};
  for (size_t index = 0; operation_at(index) != nullptr; ++index) {
    if (std::strcmp(operation_at(index)->name, name) == 0) return &kTables[index];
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
  const auto& rows = backend_of(state).kernels();
  if (index >= rows.size()) return nullptr;
  *operation = rows[index]->operation;
  return rows[index]->name;
}

kl_status warm(void* state, const char* operation) {
  return guarded(backend_of(state).host(), [&] { backend_of(state).warm(operation); });
}

constexpr kl_plugin kTable = {
    .size = sizeof(kl_plugin),
    .abi = KL_PLUGIN_ABI,
    .open = open,
    .close = [](void* state) { delete &backend_of(state); },
    .find_operation = [](void*,
                         const char* name) { return find_among(name, std::make_index_sequence<kMostOperations>()); },
    .describe_kernel = describe_kernel,
    .warm = warm,
};

}  // namespace

Job::Job(const kl_job& job, const Operation& operation) : job_(job) {
  if (operation.operand_count != kAnyOperands && job.operand_count != operation.operand_count)
    throw Failure{KL_UNSUPPORTED, kNewerCore};
  if (job.options == nullptr) return;
  switch (operation.options) {
    case Options::kNone: throw Failure{KL_UNSUPPORTED, kNewerCore};
    case Options::kOfProduct: {
      const auto& given = known_part_of<kl_product_options>(job.options, KL_MATMUL_TRANSPOSE | KL_MATMUL_ACCUMULATE);
      std::memcpy(&options_, job.options, std::min<size_t>(given.size, sizeof(options_)));
      break;
    }
    case Options::kOfStream:
      known_part_of<kl_stream_options>(job.options, KL_STREAM_OF_RMS | KL_STREAM_OWN_CHUNKS | KL_STREAM_RANGE);
      break;
    case Options::kOfOptimizer:
      known_part_of<kl_optimize_options>(job.options, KL_OPTIMIZE_MAXIMIZE | KL_OPTIMIZE_NESTEROV);
      break;
    case Options::kOfSparsePiece:
      if (known_part_of<kl_sparse_piece>(job.options, KL_PIECE_4_BY_COLUMNS | KL_PIECE_6_BY_COLUMNS).layout >
          KL_SPARSE_2_OF_4)
        throw Failure{KL_UNSUPPORTED, kNewerCore};
  }
}

const kl_quantized& Job::quantized(int index) const {
  return known_part_of<kl_quantized>(job_.operands[index], kEveryFlag);
}

}  // namespace kernlet::plugin

const kl_plugin* kl_plugin_entry(uint32_t core_abi) {
  return core_abi == KL_PLUGIN_ABI ? &kernlet::plugin::kTable : nullptr;
}
