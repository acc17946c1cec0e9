// The operations that a plugin offers. docs/plugins.md gives each one's operands.
#pragma once

#include <cstring>
#include <optional>

#include "plugins/host/backend.hpp"

namespace kernlet::plugin {

struct Operation;

class Job {
 public:
  // Refuses a job that holds anything that this plugin does not know, as one from a newer core may.
  Job(const kl_job& job, const Operation& operation);

  [[nodiscard]] const kl_tensor& tensor(int index) const {
    return *static_cast<const kl_tensor*>(job_.operands[index]);
  }
  [[nodiscard]] const kl_quantized& quantized(int index) const;
  [[nodiscard]] const kl_product_options& options() const { return options_; }
  [[nodiscard]] const kl_stream_options& stream_options() const {
    return *static_cast<const kl_stream_options*>(job_.options);
  }
  [[nodiscard]] const kl_sparse_piece& sparse_piece() const {
    return *static_cast<const kl_sparse_piece*>(job_.options);
  }
  [[nodiscard]] const kl_optimize_options& optimize_options() const {
    return *static_cast<const kl_optimize_options*>(job_.options);
  }
  [[nodiscard]] int operand_count() const { return static_cast<int>(job_.operand_count); }
  [[nodiscard]] const kl_call& call() const { return *job_.call; }
  [[nodiscard]] int64_t origin() const { return job_.origin; }
  [[nodiscard]] int64_t second_origin() const { return job_.second_origin; }
  [[nodiscard]] int64_t second_length() const { return job_.second_length; }
  [[nodiscard]] kernels::Report* report() const { return reinterpret_cast<kernels::Report*>(job_.call->report); }

 private:
  const kl_job& job_;
  kl_product_options options_{};
};

enum class Options : u8 { kNone, kOfProduct, kOfStream, kOfSparsePiece, kOfOptimizer };
constexpr uint32_t kAnyOperands = 0;  // The operation checks their number.

struct Operation {
  const char* name;
  uint32_t operand_count;
  uint32_t (*choose)(const Backend& backend, const Job& job);
  void (*run)(Backend& backend, const Job& job, uint32_t kernel);
  uint64_t (*scratch)(const Backend& backend, const Job& job, uint32_t kernel) = nullptr;
  Options options = Options::kNone;
};

// Each family of a plugin defines FAMILY_operations(), and the plugin's generated source joins them.
using Operations = std::span<const Operation* const>;
std::span<Operations (*const)()> families();

struct Wanted {
  std::string_view operation;
  int format;          // 0: any.
  int dtype;           // The same.
  const char* forced;  // A kernel's name, or null.
};

// The kernel of least cost among those that the call allows. `cost` gives nothing for a row that cannot take the job.
template <class Kernel = KernelInfo, class Cost>
uint32_t choose_kernel(const Backend& backend, const Wanted& wanted, const Cost& cost) {
  const char* forced = wanted.forced;
  decltype(cost(std::declval<Kernel>())) least;
  uint32_t best = 0;
  for (uint32_t kernel = 0; kernel < backend.kernels().size(); ++kernel) {
    const KernelInfo& row = backend.kernel(kernel);
    if (wanted.dtype != 0 && (row.dtype != 0 ? row.dtype != wanted.dtype : !is_float_dtype(wanted.dtype))) continue;
    if (wanted.format != 0 && (static_cast<u32>(wanted.format) >= 64 || (row.formats >> wanted.format & 1) == 0))
      continue;
    if (row.operation != wanted.operation || (forced != nullptr && std::strcmp(row.name, forced) != 0)) continue;
    if (const auto own = cost(backend.kernel<Kernel>(kernel)); own && (!least || *own < *least)) {
      least = own;
      best = kernel;
    }
  }
  if (least) return best;
  throw Failure{KL_UNSUPPORTED, forced != nullptr
                                    ? std::string(forced) + " cannot take operands of this type, shape or alignment"
                                    : "it has no " + std::string(wanted.operation) +
                                          " kernel for this format and type; install a newer plugin"};
}

inline i64 bytes_of(int float_dtype) { return float_dtype == KL_F32 ? 4 : 2; }

inline bool is_aligned(const void* data, uintptr_t bytes) { return reinterpret_cast<uintptr_t>(data) % bytes == 0; }

}  // namespace kernlet::plugin
