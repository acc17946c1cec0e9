// Counts what a launch allocates and asks of the driver. It replaces operator new for all the tests.
#include <dlfcn.h>
#include <execinfo.h>

#include <cstdlib>

#include "core/check/selftest/planned.hpp"
#include "tests/fake_driver/fake.hpp"
#include "tests/support/support.hpp"

namespace {

thread_local bool counts_allocations = false;
thread_local int64_t allocations = 0;

bool is_called_by_driver() {
  void* frames[16];
  const int depth = backtrace(frames, std::size(frames));
  return std::any_of(frames, frames + depth, [](void* frame) {
    Dl_info info{};
    return dladdr(frame, &info) != 0 && std::string_view(info.dli_fname).find("libcuda") != std::string_view::npos;
  });
}

}  // namespace

void* operator new(size_t bytes) {
  if (counts_allocations && !is_called_by_driver()) ++allocations;
  void* data = std::malloc(bytes);
  if (data == nullptr) throw std::bad_alloc();
  return data;
}
void operator delete(void* data) noexcept { std::free(data); }
void operator delete(void* data, size_t /*bytes*/) noexcept { std::free(data); }

namespace kernlet::test {
namespace {

int64_t allocations_of(const std::function<kl_status()>& work) {
  allocations = 0;
  counts_allocations = true;
  const kl_status status = work();
  counts_allocations = false;
  kl::check(status);
  return allocations;
}

}  // namespace

TEST_CASE("a planned matmul allocates nothing, and asks the driver for little but its launches") {
  for (const int gpu : {fake::kT4, fake::kA100, fake::kH100}) {
    const check::Session session(
        create_context({.device = formatted("cuda:{}", gpu), .plugin_path = KERNLET_PLUGIN_FOLDER}));
    for (const char* format : {"nf4", "int4_grouped", "q5_k"}) {
      for (const int64_t tokens : {1, 64, 1024}) {
        INFO(formatted("GPU {}, {}, M={}", gpu, format, tokens));
        const check::DeviceArray x(session, KL_F16, {tokens, 1024});
        const check::DeviceArray y(session, KL_F16, {tokens, 512});
        const check::DeviceQuantized w(session, session.on_device(host_tensor(nullptr, KL_F16, {512, 1024}), nullptr),
                                       {format});
        kl_plan* made = nullptr;
        kl::check(kl_matmul_plan(session.context(), &x.tensor, &w.view, &y.tensor, nullptr, nullptr, &made));
        const kl::Plan plan(made);
        kl_call call = session.call();
        kl::check(kl_plan_scratch(plan.get(), &call.scratch.bytes));
        const kl::Memory scratch = allocate(session, static_cast<int64_t>(call.scratch.bytes));
        call.scratch.data = scratch.get();
        check::Addresses addresses;
        addresses.add(&x.tensor);
        addresses.add(&w.view);
        addresses.add(&y.tensor);
        const auto launch = [&] {
          return kl_plan_launch(plan.get(), addresses.all.data(), std::ssize(addresses.all), &call);
        };

        CHECK(allocations_of(
                  [&] { return kl_matmul(session.context(), &x.tensor, &w.view, &y.tensor, nullptr, &call); }) > 0);
        CHECK(allocations_of(launch) == 0);
        fake::set({});
        CHECK(allocations_of(launch) == 0);
        // Entering the context takes four calls, and a kernel has at most four tensor maps.
        const fake::Observed seen = fake::observe();
        CHECK(seen.calls <= 4 + std::ssize(seen.launches) * (gpu == fake::kH100 ? 5 : 1));
      }
    }
  }
}

}  // namespace kernlet::test
