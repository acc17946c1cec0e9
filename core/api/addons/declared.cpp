#include "core/api/addons/declared.hpp"

#include "core/api/addons/sum.hpp"
#include "core/api/arguments.hpp"
#include "core/api/boundary.hpp"
#include "core/base/text.hpp"
#include "core/runtime/declarations.hpp"

namespace kernlet {
namespace {

constexpr int64_t kLastAxisStep = 64;  // Pieces of a packed row then stay aligned, whatever the type.

bool has_axis(uint32_t mask, int axis) { return (mask >> axis & 1) != 0; }

// With leading axes of length 1 added, and its strides set.
kl_tensor read_four_axes(const kl_operand_declaration& declared, const kl_tensor& given) {
  const char* name = declared.name;
  if (given.dtype == 0 || std::ranges::count(declared.dtypes, given.dtype) == 0) {
    std::vector<std::string> types;
    for (const int32_t dtype : declared.dtypes) {
      if (dtype != 0) types.push_back(dtype_name(dtype));
    }
    fail(KL_INVALID, "{}.dtype is {}; expected {}", name, dtype_name(given.dtype), join(types, " or "));
  }
  const kl_tensor tensor = read_tensor(name, &given);
  if (tensor.rank > KL_MAX_AXES)
    fail(KL_INVALID, "{} has shape {}; expected at most {} axes", name, shape_text(shape_of(tensor)), +KL_MAX_AXES);
  kl_tensor wide{tensor.data, tensor.device, tensor.device_id, tensor.dtype, KL_MAX_AXES, 1, {1, 1, 1, 1}, {}};
  int64_t packed = 1;
  for (int from = tensor.rank - 1, to = KL_MAX_AXES - 1; from >= 0; packed *= tensor.shape[from--], --to) {
    wide.shape[to] = tensor.shape[from];
    if (wide.shape[to] <= 1) continue;
    wide.strides[to] = tensor.strided != 0 ? tensor.strides[from] : packed;
    if (!checked_size(std::array{wide.shape[to], wide.strides[to]}, element_bytes(tensor.dtype))) {
      fail(KL_INVALID, "{} has strides {}, which are negative or too large", name,
           shape_text({tensor.strides, static_cast<size_t>(tensor.rank)}));
    }
  }
  return wide;
}

// No two elements share an address if each axis steps past all that the axes with smaller strides reach.
void require_distinct_elements(const char* name, const kl_tensor& tensor) {
  for (int axis = 0; axis < KL_MAX_AXES && element_count(tensor) > 0; ++axis) {
    int64_t reach = 0;
    for (int other = 0; other < KL_MAX_AXES; ++other) {
      if (other != axis && tensor.strides[other] <= tensor.strides[axis])
        reach += (tensor.shape[other] - 1) * tensor.strides[other];
    }
    if (tensor.shape[axis] > 1 && tensor.strides[axis] <= reach)
      fail(KL_INVALID, "{} is written, but its strides make some of its elements share their memory", name);
  }
}

class DeclaredCall {
 public:
  DeclaredCall(const kl_declaration& operation, const kl_tensor* given)
      : declared_(operation.operands, operation.operand_count), uncut_axes_(operation.uncut_axes) {
    for (const kl_operand_declaration& each : declared_) {
      const kl_tensor& tensor = given[operands_.size()];
      const bool is_absent = (each.flags & KL_OPERAND_OPTIONAL) != 0 && tensor.dtype == 0 && tensor.data == nullptr;
      const TensorSlot slot{static_cast<int>(operands_.size()), each.name, static_cast<Access>(each.access)};
      kl_tensor& view = operands_.emplace_back(slot, is_absent ? kl_tensor{} : read_four_axes(each, tensor)).value.view;
      if (is_absent) continue;
      if (!match_shape(each, view)) {
        fail(KL_INVALID, "{} has shape {}, which does not {} {}, the shape of {}", each.name,
             shape_text(shape_of(tensor)), (each.flags & KL_OPERAND_BROADCAST) != 0 ? "broadcast to" : "match",
             shape_text(shape_of(given[0])), declared_[0].name);
      }
      if (each.access == KL_READ) continue;
      require_distinct_elements(each.name, view);
      const bool is_total =
          (each.access == KL_UPDATE && each.own_axes == kEveryAxis) || operation.total_bytes != nullptr;
      if (!is_total) uncut_axes_ |= each.own_axes;
    }
    for (Operand& operand : operands_) operand.in_place = alike_among(declared_[operand.index].in_place, operand);
  }

  [[nodiscard]] Axes axes() const {
    Axes axes;
    for (int axis = 0; axis < KL_MAX_AXES; ++axis) {
      const int64_t length = work().shape[axis];
      axes[axis] = {length, has_axis(uncut_axes_, axis) ? length : (axis == KL_MAX_AXES - 1 ? kLastAxisStep : 1)};
    }
    return axes;
  }

  [[nodiscard]] const Operands& whole() const { return operands_; }

  [[nodiscard]] Operands part(const Piece& piece) const {
    Operands part = operands_;
    for (Operand& operand : part) {
      kl_tensor& view = operand.value.view;
      for (int axis = 0; axis < view.rank; ++axis) {
        if (has_axis(declared_[operand.index].own_axes, axis)) continue;
        view.data = advance(view.data, piece[axis].begin * view.strides[axis] * element_bytes(view.dtype));
        view.shape[axis] = piece[axis].length();
      }
    }
    return part;
  }

 private:
  [[nodiscard]] const kl_tensor& work() const { return operands_[0].value.view; }

  // Gives a broadcast axis the work's length. Its stride is 0 already.
  bool match_shape(const kl_operand_declaration& declared, kl_tensor& view) const {
    for (int axis = 0; axis < KL_MAX_AXES; ++axis) {
      if (has_axis(declared.own_axes, axis) || view.shape[axis] == work().shape[axis]) continue;
      if ((declared.flags & KL_OPERAND_BROADCAST) == 0 || view.shape[axis] != 1) return false;
      view.shape[axis] = work().shape[axis];
    }
    return true;
  }

  // Those of the operands in `mask` that have each element where `written` has it, if they start at the same address.
  [[nodiscard]] uint32_t alike_among(uint32_t mask, const Operand& written) const {
    const kl_tensor& own = written.value.view;
    for (const Operand& operand : operands_) {
      const kl_tensor& other = operand.value.view;
      if (element_bytes(other.dtype) != element_bytes(own.dtype) || !std::ranges::equal(other.shape, own.shape) ||
          !std::ranges::equal(other.strides, own.strides))
        mask &= ~(1U << operand.index);
    }
    return mask;
  }

  std::span<const kl_operand_declaration> declared_;
  uint32_t uncut_axes_;
  Operands operands_;
};

// Runs the declaration's own functions on the whole job. Sets the step's depth, and gives a sum's bytes for each row.
int64_t check_whole(const kl_declaration& operation, const kl_host& host, Step& step) {
  const Operands operands = step.operands(whole_of(step.axes));
  const std::vector<const void*> pointers = pointers_to(operands);
  const auto settings = sized<kl_call>();
  kl_job job{pointers.data(), std::ssize(pointers), step.options.data, &settings, {}, {}};
  for (int axis = 0; axis < KL_MAX_AXES; ++axis) job.axes[axis] = {0, step.axes[axis].length, step.axes[axis].length};
  if (const kl_status status = operation.check != nullptr ? operation.check(&host, &job) : KL_OK; status != KL_OK)
    throw Error(status, Backend::take_reason());
  step.depth = operation.depth != nullptr ? operation.depth(&job) : 0;
  return operation.total_bytes != nullptr ? static_cast<int64_t>(operation.total_bytes(&job)) : 0;
}

}  // namespace

void run_declared(Call& call, const kl_declaration& operation, int64_t count, const kl_tensor* operands,
                  const void* options) {
  if (count != operation.operand_count) {
    std::vector<std::string> names;
    for (const auto& each : std::span(operation.operands, operation.operand_count)) names.emplace_back(each.name);
    fail(KL_INVALID, "count is {}; expected {}, for {}", count, names.size(), join(names, ", "));
  }
  std::vector<std::byte> own_options(operation.options_bytes);
  if (!own_options.empty()) {
    if (options != nullptr)
      read_growable("options", options, own_options.data(), operation.options_bytes, operation.known_flags);
    std::memcpy(own_options.data(), &operation.options_bytes, sizeof(operation.options_bytes));
  } else if (options != nullptr) {
    fail(KL_INVALID, "options is set, but {} has none", operation.name);
  }

  const DeclaredCall declared(operation, &required("operands", operands));
  Step step{.operation = operation.name,
            .axes = declared.axes(),
            .operands = [&](const Piece& piece) { return declared.part(piece); },
            .options = {own_options.data(), own_options.size()},
            .most_scratch = static_cast<int64_t>(operation.most_scratch)};
  if (operation.total_bytes != nullptr) check_sum(declared.whole(), operands[0], operands[count - 1]);
  const int64_t total_bytes = check_whole(operation, call.backend().host(), step);
  call.begin(declared.whole(), {operation.name});
  if (total_bytes > 0) {
    run_sum(call, step, total_bytes);
  } else {
    call.run(step);
  }
}

}  // namespace kernlet
