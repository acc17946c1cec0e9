// Finding, choosing and swapping add-ons, and the checks on their operands. tests/addon holds the example.
#include "tests/addon/example.h"
#include "tests/fake_driver/fake.hpp"
#include "tests/support/machine.hpp"

namespace kernlet::test {
namespace {

struct InstalledAddon {
  InstalledAddon() { write_file(folder / "kernlet-example.so", read_file(KERNLET_EXAMPLE_HOST_LIBRARY)); }

  [[nodiscard]] kl::Context on(const std::string& device, const std::string& plugin = "") const {
    return create_context({.device = device, .plugin = plugin, .plugin_path = folder.path()});
  }
  [[nodiscard]] kl::Context on_l4(const std::string& plugin = "") const {
    return on(formatted("cuda:{}", fake::kL4), plugin);
  }

  // The base plugin and the add-on's.
  static std::string backends_of(const kl::Context& context) {
    if (const kl_status status = kl_addon_open(context.get(), "example", nullptr); status != KL_OK)
      return outcome(status);
    const auto described = nlohmann::json::parse(describe(context.get(), "context"));
    return formatted("{} {}", described["backend"].get<std::string>(),
                     described["addons"][0]["backend"].get<std::string>());
  }

  Folder folder;
};

kl_tensor strided_floats(float* data, const Shape& shape, const Shape& strides) {
  kl_tensor tensor = host_tensor(data, KL_F32, shape);
  tensor.strided = 1;
  std::ranges::copy(strides, tensor.strides);
  return tensor;
}

}  // namespace

TEST_CASE_METHOD(InstalledAddon, "an add-on's operation broadcasts, works in place, and runs from a plan") {
  const kl::Context context = on("cpu");
  std::vector<float> x = {1, 2, 3, 4, 5, 6};
  std::vector<float> b = {10, 20};
  const kl_tensor operands[] = {host_tensor(x.data(), KL_F32, {2, 3}), host_tensor(b.data(), KL_F32, {2, 1}),
                                host_tensor(x.data(), KL_F32, {2, 3})};
  REQUIRE(outcome(kl_run(context.get(), EXAMPLE_ADD, 3, operands, nullptr, nullptr)) == "ok");
  CHECK(x == std::vector<float>{11, 12, 13, 24, 25, 26});

  const example_add_options options{sizeof(options), 0, -1};
  kl_plan* made = nullptr;
  REQUIRE(outcome(kl_run_plan(context.get(), EXAMPLE_ADD, 3, operands, &options, nullptr, &made)) == "ok");
  const kl::Plan plan(made);
  std::vector<float> y(6);
  for (float* output : {y.data(), x.data()}) {
    void* const addresses[] = {x.data(), b.data(), output};
    REQUIRE(outcome(kl_plan_launch(plan.get(), addresses, 3, nullptr)) == "ok");
    CHECK(std::vector(output, output + 6) == std::vector<float>{1, 2, 3, 4, 5, 6});
  }
}

TEST_CASE_METHOD(InstalledAddon, "operands that do not fit an add-on's declaration are refused by name") {
  const kl::Context context = on("cpu");
  std::vector<float> memory(300);
  float* data = memory.data();
  const kl_tensor x = host_tensor(data, KL_F32, {4, 4});
  const kl_tensor b = host_tensor(data + 100, KL_F32, {4});
  const kl_tensor y = host_tensor(data + 200, KL_F32, {4, 4});
  const auto run = [&](const char* name, std::vector<kl_tensor> operands, const void* options = nullptr) {
    return outcome(kl_run(context.get(), name, std::ssize(operands), operands.data(), options, nullptr));
  };
  CHECK(run(EXAMPLE_RMS_NORM, {x, {}, y}) == "ok");
  CHECK(run(EXAMPLE_ADD, {host_tensor(nullptr, KL_F32, {0, 4}), b, host_tensor(nullptr, KL_F32, {0, 4})}) == "ok");
  CHECK_THAT(run(EXAMPLE_ADD, {x, {}, y}), has("b.dtype is 0x0; expected f32"));
  CHECK_THAT(run(EXAMPLE_ADD, {x, y}), has("count is 2; expected 3, for x, b, y"));
  CHECK_THAT(run(EXAMPLE_ADD, {x, host_tensor(b.data, KL_F16, {4}), y}), has("b.dtype is f16; expected f32"));
  CHECK_THAT(run(EXAMPLE_ADD, {x, host_tensor(b.data, KL_F32, {3}), y}),
             has("b has shape [3], which does not broadcast to [4, 4], the shape of x"));
  CHECK_THAT(run(EXAMPLE_ADD, {x, b, host_tensor(y.data, KL_F32, {4})}), has("y has shape [4], which does not match"));
  CHECK_THAT(run(EXAMPLE_ADD, {host_tensor(data, KL_F32, {1, 1, 1, 4, 4}), b, y}), has("expected at most 4 axes"));
  CHECK_THAT(run(EXAMPLE_ADD, {strided_floats(data + 12, {4, 4}, {-4, 1}), b, y}), has("negative or too large"));
  for (const int64_t stride : {0, 1, 3})
    CHECK_THAT(run(EXAMPLE_ADD, {x, b, strided_floats(data + 200, {4, 4}, {stride, 1})}), has("share their memory"));
  // In place means the very same view, and only of an operand that the declaration names.
  CHECK_THAT(run(EXAMPLE_ADD, {x, b, strided_floats(data, {4, 4}, {1, 4})}), has("y is written, and overlaps x"));
  CHECK_THAT(run(EXAMPLE_ADD, {x, b, host_tensor(data + 1, KL_F32, {4, 4})}), has("y is written, and overlaps x"));
  CHECK_THAT(run(EXAMPLE_ADD, {x, y, y}), has("y is written, and overlaps b"));

  const example_rms_norm_options negative{sizeof(negative), 0, -1};
  const example_add_options flagged{sizeof(flagged), 1, 0};
  CHECK_THAT(run(EXAMPLE_RMS_NORM, {x, b, y}, &negative), has("invalid: kl_run: options.epsilon is negative"));
  CHECK_THAT(run(EXAMPLE_ADD, {x, b, y}, &flagged), has("options.flags holds 0x1"));
  CHECK_THAT(run("example.divide", {x, b, y}), has("the add-on example has only add, rms_norm"));
  CHECK_THAT(run("add", {x, b, y}), has("expected an add-on's name, a dot"));
  CHECK_THAT(run("msm.sum", {x}), has("no backend") && has("install the package kernlet-msm"));
  memory[5] = float_from_bits(kNanBits);
  CHECK_THAT(run(EXAMPLE_RMS_NORM, {x, b, y}), has("bad data") && has("kind 256 at element 1"));
}

TEST_CASE_METHOD(InstalledAddon, "an add-on's plugin follows the base plugin, through swaps too") {
  write_file(folder / "kernlet-sm80.so", stub_plugin("sm80", "8.0+"));
  write_file(folder / "kernlet-sm89.so", stub_plugin("sm89", "8.9"));
  const kl::Context context = on_l4();
  CHECK_THAT(backends_of(context),
             has("no plugin of the add-on example") && has("install the package kernlet-example-sm89"));
  write_file(folder / "kernlet-example-sm89.so", stub_addon_plugin("sm89", "8.9", "version=1.1.0\n"));
  CHECK_THAT(backends_of(context), has("it is of version 1.1.0 and the add-on's host library of 1.0.0"));
  write_file(folder / "kernlet-example-sm80.so", stub_addon_plugin("sm80", "8.0+"));
  CHECK(backends_of(context) == "sm89 example-sm80");

  write_file(folder / "kernlet-example-sm89.so", stub_addon_plugin("sm89", "8.9"));
  const std::pair<const char*, const char*> swaps[] = {
      {nullptr, "sm89 example-sm89"}, {"sm80", "sm80 example-sm80"}, {"example-sm89", "sm80 example-sm89"}};
  for (const auto& [plugin, backends] : swaps) {
    CHECK(outcome(kl_context_swap(context.get(), plugin)) == "ok");
    CHECK(backends_of(context) == backends);
  }
  for (const char* base : {"sm80", "sm89"})
    write_file(folder / formatted("kernlet-example-{}.so", base), stub_addon_plugin(base, "8.9", "test=refuse\n"));
  CHECK_THAT(outcome(kl_context_swap(context.get(), "sm89")), has("does not like this GPU"));
  CHECK(backends_of(context) == "sm80 example-sm89");
  CHECK_THROWS_WITH(on_l4("example-sm89"), has("a plugin of the add-on example") && has("name a base plugin"));

  const Folder twins;
  write_file(twins / "kernlet-example-twin.so", stub_addon_plugin("twin", "8.9"));
  CHECK(backends_of(on_l4(write_file(twins / "kernlet-twin.so", stub_plugin("twin", "8.9")))) == "twin example-twin");
}

TEST_CASE("doctor lists add-ons without running them, and selftest runs their cases") {
  const Machine machine("gpus=7.5,9.0");
  machine.install("kernlet-sm90.so", stub_plugin("sm90", "9.0"));
  machine.install("kernlet-example-sm90.so", stub_addon_plugin("sm90", "9.0"));
  CHECK_THAT(machine.run("doctor").out, has("unusable: the add-on example has no host library"));
  CHECK(machine.run("selftest example --device cpu").code == 1);
  machine.install("kernlet-example.so", read_file(KERNLET_EXAMPLE_HOST_LIBRARY));
  const auto doctor = machine.doctor();
  const auto& addon = doctor["addons"][0];
  CHECK(doctor["plugins"].size() == 1);
  CHECK(addon["version"] == "1.0.0");
  CHECK(addon["problem"].is_null());
  CHECK_THAT(addon["devices"][0]["advice"].get<std::string>(), has("install the package kernlet-example-sm75"));
  CHECK(addon["devices"][1]["plugin"] == "example-sm90");

  const Finished passed = machine.run("selftest example --quick --device cpu");
  CHECK(passed.code == 0);
  CHECK_THAT(passed.out, has("Checked 2 kernels"));
  // The stub runs nothing, so the cases must notice.
  CHECK_THAT(machine.run("selftest example --quick --device cuda:1").out,
             has("FAILED example.add, packed: element 0 of y"));
  CHECK(machine.run("selftest sample").code == 2);
}

}  // namespace kernlet::test
