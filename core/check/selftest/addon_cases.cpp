#include "core/check/selftest/addon_cases.hpp"

#include <kernlet/plugin.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/check/cuda_client.hpp"

namespace kernlet::check {
namespace {

// Where the element of that row-major index is, in elements.
int64_t offset_of(const kl_tensor& tensor, int64_t index) {
  if (tensor.strided == 0) return index;
  int64_t offset = 0;
  for (int axis = tensor.rank - 1; axis >= 0; index /= tensor.shape[axis--])
    offset += index % tensor.shape[axis] * tensor.strides[axis];
  return offset;
}

// From its first element to past its last.
std::span<const std::byte> span_of(const kl_tensor& tensor) {
  const int64_t count = tensor.dtype != 0 ? element_count(tensor) : 0;
  const int64_t elements = count == 0 ? 0 : offset_of(tensor, count - 1) + 1;
  return {static_cast<const std::byte*>(tensor.data), static_cast<size_t>(elements * element_bytes(tensor.dtype))};
}

double number_at(const std::byte* place, int32_t dtype) {
  if (is_float_dtype(dtype)) return load_float(place, dtype, 0);
  uint64_t bits = 0;
  std::memcpy(&bits, place, element_bytes(dtype));
  if (dtype == KL_F64) return std::bit_cast<double>(bits);
  const auto unused = static_cast<int>(64 - 8 * element_bytes(dtype));
  const bool is_signed = (dtype & 0xFF) == (KL_I8 & 0xFF);
  return is_signed ? static_cast<double>(static_cast<int64_t>(bits << unused) >> unused) : static_cast<double>(bits);
}

// A case's operands between guard bytes, with the strides and the sharing that the add-on gave them.
class PlacedCase {
 public:
  PlacedCase(const Session& session, Place place, const kl_declaration& operation, const kl_case& given)
      : given_(given), declared_(operation.operands, operation.operand_count) {
    const std::span originals(given.operands, declared_.size());
    for (const kl_tensor& original : originals) {
      const auto first = std::ranges::find(originals, original.data, &kl_tensor::data) - originals.begin();
      memory_.emplace_back(session, place, std::ssize(span_of(original)),
                           std::max<int64_t>(element_bytes(original.dtype), 1));
      holders_.push_back(first);
      tensors.push_back(original.dtype != 0 ? memory_[first].locate(original) : kl_tensor{});
    }
  }

  void reset() const {
    for (size_t i = 0; i < memory_.size(); ++i) memory_[i].write(span_of(given_.operands[i]));
  }

  // Gives the bytes of all operands, so that two runs can be compared.
  [[nodiscard]] Bytes expect_right() const {
    std::vector<Bytes> after;
    after.reserve(memory_.size());
    for (const GuardedBytes& memory : memory_) after.push_back(memory.read());
    std::vector<Bytes> others = after;  // With each output's elements put back as they were.
    for (size_t i = 0; i < declared_.size(); ++i) {
      if (declared_[i].access != KL_READ && tensors[i].dtype != 0) expect_output(i, others[holders_[i]]);
    }
    Bytes all;
    for (size_t i = 0; i < declared_.size(); ++i) {
      expect_same_bytes(formatted("what is no output in {}", declared_[i].name), others[i],
                        span_of(given_.operands[i]));
      all.insert(all.end(), after[i].begin(), after[i].end());
    }
    return all;
  }

  std::vector<kl_tensor> tensors;

 private:
  void expect_output(size_t operand, Bytes& bytes) const {
    const kl_tensor& original = given_.operands[operand];
    const char* name = declared_[operand].name;
    const int64_t size = element_bytes(original.dtype);
    const int64_t count = element_count(original);
    const double* wanted = given_.expected != nullptr ? given_.expected[operand] : nullptr;
    if (wanted == nullptr) return expect(count == 0, "the case has no expected values for {}", name);
    double largest = 0;
    for (int64_t i = 0; i < count; ++i) largest = std::max(largest, std::isfinite(wanted[i]) ? std::abs(wanted[i]) : 0);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t at = offset_of(original, i) * size;
      const double got = number_at(&bytes[at], original.dtype);
      const bool is_same = got == wanted[i] || (std::isnan(got) && std::isnan(wanted[i]));
      expect(is_same || std::abs(got - wanted[i]) <= given_.tolerance * largest, "element {} of {} is {}; expected {}",
             i, name, got, wanted[i]);
      std::memcpy(&bytes[at], &span_of(original)[at], size);
    }
  }

  const kl_case& given_;
  std::span<const kl_operand_declaration> declared_;
  std::vector<GuardedBytes> memory_;
  std::vector<size_t> holders_;  // Of each operand, the first that shares its buffer.
};

// Whether the smallest piece of a case leaves room under the small limit. One head's keys, for example, are never cut.
bool suits_small_limit(const kl_declaration& operation, const kl_case& given) {
  constexpr size_t kMostBytes = 96 << 10;
  size_t bytes = 0;
  for (uint32_t i = 0; i < operation.operand_count; ++i) {
    const kl_tensor& tensor = given.operands[i];
    const uint32_t whole_axes = operation.operands[i].own_axes | operation.uncut_axes;
    size_t least = tensor.dtype != 0 ? element_bytes(tensor.dtype) : 0;
    for (int axis = 0; axis < tensor.rank; ++axis)
      least *= (whole_axes >> (KL_MAX_AXES - tensor.rank + axis) & 1) != 0 ? tensor.shape[axis] : 1;
    bytes += least;
  }
  return bytes <= kMostBytes;
}

struct AddonRun {
  void run(const kl_case& given) const {
    const std::span all(declarations->operations, declarations->operation_count);
    const auto operation = std::ranges::find(all, std::string_view(given.operation), &kl_declaration::name);
    const std::string name = formatted("{}.{}", addon, given.operation);
    if (suite.pass().all_on_host && operation != all.end() && !suits_small_limit(*operation, given)) return;
    const auto body = [&](const std::string& kernel) {
      expect(operation != all.end(), "the add-on declares no such operation");
      const PlacedCase placed(session, suite.place({.exact = true}), *operation, given);
      const auto run_once = [&](const kl_call& call) {
        return queue<kl_run, kl_run_plan>(session, call, name.c_str(), std::ssize(placed.tensors), placed.tensors,
                                          given.options);
      };
      placed.reset();
      if (given.fault.position != 0) {
        expect_report(session, given.fault.cause, static_cast<int64_t>(given.fault.position) - 1, [&](kl_call call) {
          call.kernel = session.call(kernel).kernel;
          return run_once(call);
        });
        return;
      }
      kl::check(run_once(session.call(kernel)));
      const Bytes first = placed.expect_right();
      placed.reset();
      if (session.is_gpu() && !suite.pass().all_on_host && !session.uses_plans() &&
          element_count(placed.tensors[0]) > 0) {
        CudaClient(session.device_id()).capture(session.stream(), [&] { kl::check(run_once(session.call(kernel))); })();
      } else {
        kl::check(run_once(session.call(kernel)));
      }
      expect_same_bytes("a second run's operands", placed.expect_right(), first);
    };
    suite.run_on_each(addon_kernels(session, addon, given.operation), formatted("{}, {}", name, given.name), body);
  }

  Suite& suite;
  const Session& session;
  const std::string& addon;
  const kl_addon* declarations = nullptr;
};

}  // namespace

std::vector<std::string> addon_kernels(const Session& session, const std::string& addon, std::string_view operation) {
  kl::check(kl_addon_open(session.context(), addon.c_str(), nullptr));
  const auto context = session.description();
  std::vector<std::string> names;
  for (const auto& each : context["addons"]) {
    if (each["name"] != addon) continue;
    for (const auto& kernel : each["kernels"]) {
      const std::string serves = kernel["operation"];
      if (operation.empty() ? serves != kPrepares : serves == operation) names.push_back(kernel["name"]);
    }
  }
  return names;
}

void addon_cases(Suite& suite, const Session& session, const std::string& addon) {
  AddonRun run{suite, session, addon};
  kl::check(kl_addon_open(session.context(), addon.c_str(), &run.declarations));
  if (run.declarations->cases == nullptr) return;  // Its kernels then fail, as kernels that no case has run.
  run.declarations->cases([](void* own, const kl_case* one) { static_cast<const AddonRun*>(own)->run(*one); }, &run);
}

}  // namespace kernlet::check
