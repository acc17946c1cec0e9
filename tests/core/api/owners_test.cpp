// The C++ owners of kernlet.hpp.
#include "tests/fake_driver/fake.hpp"
#include "tests/support/support.hpp"

namespace kernlet::test {

TEST_CASE("an empty owner makes no context") {
  setenv("KERNLET_DEVICE", "no such device", 1);
  CHECK_THROWS_AS(kl::Context(), kl::Error);
  CHECK_NOTHROW(kl::Memory(), kl::Stream(), kl::Plan());
  unsetenv("KERNLET_DEVICE");
}

TEST_CASE("owners keep their context alive, and release everything") {
  stub_context(fake::kH100);  // The first use also starts the driver.
  const int64_t objects = fake::observe().live_objects;
  {
    kl::Memory memory = kl::allocate(stub_context(fake::kH100), KL_CUDA, 256);
    const kl::Stream stream = kl::make_stream(stub_context(fake::kH100));
    const int64_t held = fake::observe().memory_bytes;
    memory.reset();
    CHECK(fake::observe().memory_bytes < held);
    CHECK(fake::observe().live_objects > objects);
  }
  CHECK(fake::observe().live_objects == objects);
}

TEST_CASE("a plan keeps its context alive, and a refused one throws") {
  check::Random random(1);
  const HostArray input = random.normals(KL_F32, {2, 64});
  const HostQuantized weights = quantize_on_host(cpu_context().get(), input.tensor(), {});
  const kl_quantized q = weights.view();
  const HostArray output(KL_F32, {2, 64});
  const kl_tensor y = output.tensor();

  const kl::Plan plan = kl::make_plan(cpu_context(), kl_dequantize_plan, &q, &y, nullptr, nullptr);
  void* const addresses[] = {q.parts[KL_PART_CODES].data, q.parts[KL_PART_SCALES].data, y.data};
  kl::check(kl_plan_launch(plan.get(), addresses, std::ssize(addresses), nullptr));
  CHECK((output.bytes == dequantize_on_host(cpu_context().get(), q, KL_F32).bytes));

  CHECK_THROWS_WITH(kl::make_plan(cpu_context(), kl_dequantize_plan, &q, nullptr, nullptr, nullptr), has("y is NULL"));
}

}  // namespace kernlet::test
