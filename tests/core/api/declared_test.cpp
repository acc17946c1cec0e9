// Operations of four axes, staged in pieces through a small device.
#include "core/api/addons/declared.hpp"

#include "core/runtime/declarations.hpp"
#include "tests/support/small_device.hpp"

namespace kernlet::test {
namespace {

enum DeclaredOperand : uint8_t { kInput, kTable, kOutput, kTotal };

int32_t& element_of(const kl_tensor& tensor, int64_t index) {
  auto* data = static_cast<int32_t*>(tensor.data);
  for (int axis = KL_MAX_AXES - 1; axis >= 0; index /= tensor.shape[axis--])
    data += index % tensor.shape[axis] * tensor.strides[axis];
  return *data;
}

// y = x plus the first and the last entry of the table's row, whose length is its own. The total gains every x.
kl_status add_ends(const kl_host* /*host*/, const kl_job* job) {
  const auto operand = [&](int index) { return *static_cast<const kl_tensor*>(job->operands[index]); };
  const kl_tensor x = operand(kInput);
  const kl_tensor table = operand(kTable);
  const int64_t entries = table.shape[3];
  for (int64_t i = 0; i < element_count(x); ++i) {
    const int64_t first = i / x.shape[3] * entries;
    element_of(operand(kTotal), 0) += element_of(x, i);
    element_of(operand(kOutput), i) =
        element_of(x, i) + element_of(table, first) + element_of(table, first + entries - 1);
  }
  return KL_OK;
}

constexpr kl_operand_declaration kEndsOperands[] = {{"x", KL_READ, 0, 0, 0, {KL_I32}},
                                                    {"table", KL_READ, KL_OPERAND_BROADCAST, 1 << 3, 0, {KL_I32}},
                                                    {"y", KL_WRITE, 0, 0, 1 << kInput, {KL_I32}},
                                                    {"total", KL_UPDATE, 0, kEveryAxis, 0, {KL_I32}}};
constexpr kl_declaration kAddEnds{"add_ends", kEndsOperands, 4,       0,       0, 0,      nullptr,
                                  add_ends,   nullptr,       nullptr, nullptr, 0, nullptr};
constexpr kl_addon kEndsAddon{&kAddEnds, 1, nullptr};

// y[row] = the sum of x[row].
kl_status sum_rows(const kl_host* /*host*/, const kl_job* job) {
  const auto operand = [&](int index) { return *static_cast<const kl_tensor*>(job->operands[index]); };
  const kl_tensor totals = operand(2);
  for (int64_t row = 0; row < job->axes[1].count; ++row) {
    auto& total = *static_cast<int32_t*>(advance(totals.data, row * totals.strides[2]));
    const int64_t count = operand(0).dtype != 0 ? job->axes[2].count * job->axes[3].count : 0;
    for (int64_t i = 0; i < count; ++i) total += element_of(operand(0), row * count + i);
    if (operand(1).dtype != 0) element_of(operand(1), row) = total;
  }
  return KL_OK;
}

constexpr kl_operand_declaration kSumOperands[] = {{"x", KL_READ, 0, 0, 0, {KL_I32}},
                                                   {"y", KL_WRITE, 0, kEveryAxis, 0, {KL_I32}}};
constexpr kl_declaration kSumRows{"sum_rows",
                                  kSumOperands,
                                  2,
                                  1 << 3,
                                  0,
                                  0,
                                  nullptr,
                                  sum_rows,
                                  nullptr,
                                  nullptr,
                                  [](const kl_job*) { return uint64_t{512}; },
                                  0,
                                  nullptr};
constexpr kl_addon kSumAddon{&kSumRows, 1, nullptr};

// The axes in any order, with gaps. For an input the strides may also make elements share their memory.
struct RandomView {
  RandomView(check::Random& random, const Shape& shape, bool may_share) : tensor(host_tensor(nullptr, KL_I32, shape)) {
    std::array<int, KL_MAX_AXES> order = {3, 2, 1, 0};
    for (int i = 0; i < 2; ++i) std::swap(order[random.below(4)], order[random.below(4)]);
    int64_t reach = 1;
    for (const int axis : order) {
      tensor.strides[axis] =
          may_share && random.below(4) == 0 ? random.below(3) : reach + random.below(2) * random.below(3);
      reach += (shape[axis] - 1) * tensor.strides[axis];
    }
    memory.resize(reach);
    for (int32_t& value : memory) value = static_cast<int32_t>(random.below(1000));
    tensor.strided = 1;
  }

  kl_tensor view() {
    tensor.data = memory.data();
    return tensor;
  }

  kl_tensor tensor;
  std::vector<int32_t> memory;
};

}  // namespace

TEST_CASE("a declared operation gives the same bytes however its strided operands are cut") {
  const Backend backend(cpu::configure({}), &kEndsAddon);
  check::Random random(1);
  for (int trial = 0; trial < 60; ++trial) {
    const Shape shape = {1 + random.below(4), 1 + random.below(6), 1 + random.below(7), 1 + random.below(150)};
    Shape table_shape = {1, 1, 1, 1 + random.below(9)};
    for (int axis = 0; axis < 3; ++axis) table_shape[axis] = random.below(2) == 0 ? 1 : shape[axis];
    const bool is_in_place = trial % 3 == 0;
    RandomView x(random, shape, !is_in_place);
    RandomView table(random, table_shape, true);
    RandomView y(random, shape, false);
    RandomView& written = is_in_place ? x : y;

    RandomView wanted = written;
    int32_t wanted_total = 0;
    kl_tensor repeated = table.view();
    for (int axis = 0; axis < 3; ++axis) {
      if (std::exchange(repeated.shape[axis], shape[axis]) == 1) repeated.strides[axis] = 0;
    }
    for (int64_t i = 0; i < element_count(shape); ++i) {
      const int64_t first = i / shape[3] * table_shape[3];
      wanted_total += element_of(x.view(), i);
      element_of(wanted.view(), i) =
          element_of(x.view(), i) + element_of(repeated, first) + element_of(repeated, first + table_shape[3] - 1);
    }

    int32_t total = 0;
    const kl_tensor operands[] = {x.view(), table.view(), written.view(), host_tensor(&total, KL_I32, {})};
    const kl::Context small = small_context(4000 + random.below(20000), trial % 4 != 0);
    Call call(*reinterpret_cast<Context*>(small.get()), backend, sized<kl_call>(), {});
    run_declared(call, kAddEnds, 4, operands, nullptr);
    INFO(formatted("trial {}, shape {}", trial, shape_text(shape)));
    CHECK((written.memory == wanted.memory));
    CHECK(total == wanted_total);
  }
}

TEST_CASE("a sum is the same however its rows and terms are cut, and whatever the pool holds from earlier calls") {
  const Backend backend(cpu::configure({}), &kSumAddon);
  check::Random random(1);
  Settings settings;
  settings.memory_limit = parse_memory_limit("it", "12KiB");
  const kl::Context small = small_context(1 << 20, true, settings);
  Context& context = *reinterpret_cast<Context*>(small.get());
  for (int trial = 0; trial < 40; ++trial) {
    const Shape shape = {1, 1 + trial, random.below(4) * random.below(300), 1 + random.below(3)};
    RandomView x(random, {1, shape[1], shape[2] + 1, shape[3]}, true);
    x.tensor.shape[2] = shape[2];
    std::vector<int32_t> sums(shape[1], -1);
    std::vector<int32_t> wanted(shape[1]);
    for (int64_t i = 0; i < element_count(shape); ++i) wanted[i / (shape[2] * shape[3])] += element_of(x.view(), i);
    if (trial % 2 == 0) context.pool().acquire(12 << 10, nullptr, MemoryPool::Wait::kNever);

    const kl_tensor operands[] = {x.view(), host_tensor(sums.data(), KL_I32, {shape[1], 1})};
    Call call(context, backend, sized<kl_call>(), {});
    run_declared(call, kSumRows, 2, operands, nullptr);
    INFO(formatted("trial {}, shape {}", trial, shape_text(shape)));
    CHECK(sums == wanted);
  }
  CHECK(memory_of(small.get()).peak <= 12 << 10);
}

TEST_CASE("declarations that the core cannot honour are refused") {
  const auto fault_with = [](int index, const std::function<void(kl_operand_declaration&)>& change) {
    std::vector<kl_operand_declaration> operands(std::begin(kEndsOperands), std::end(kEndsOperands));
    change(operands[index]);
    kl_declaration changed = kAddEnds;
    changed.operands = operands.data();
    check_declarations("it", {&changed, 1, nullptr});
  };
  CHECK_NOTHROW(fault_with(kInput, [](auto&) {}));
  CHECK_THROWS_WITH(fault_with(kInput, [](auto& x) { x.flags = KL_OPERAND_OPTIONAL; }), has("the first operand"));
  CHECK_THROWS_WITH(fault_with(kOutput, [](auto& y) { y.flags = KL_OPERAND_BROADCAST; }), has("cannot be broadcast"));
  CHECK_THROWS_WITH(fault_with(kOutput, [](auto& y) { y.in_place = 1 << 4; }), has("in_place"));
  CHECK_THROWS_WITH(fault_with(kTable, [](auto& table) { table.dtypes[0] = 0; }), has("a name and a type"));
}

}  // namespace kernlet::test
