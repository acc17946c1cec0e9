// Fails each call to the fake driver in turn.
#pragma once

#include "tests/fake_driver/fake.hpp"
#include "tests/support/support.hpp"

namespace kernlet::test {

// `work` makes and destroys its own contexts. Each time it must recover or throw a status, and leave nothing behind.
inline void fail_each_driver_call(const std::function<void()>& work) {
  work();  // The first use also starts the driver.
  fake::set({});
  work();
  const fake::Observed clean = fake::observe();
  for (const int failure : {2, 999}) {
    int64_t refused = 0;
    for (int64_t call = 1; call <= clean.calls; ++call) {
      INFO(formatted("call {} fails with {}", call, failure));
      fake::set({.failing_call = call, .failure = failure});
      try {
        work();
      } catch (const Error& error) {
        ++refused;
        INFO(error.what());
        REQUIRE(
            (error.status() == KL_NO_MEMORY || error.status() == KL_DEVICE_ERROR || error.status() == KL_NO_BACKEND));
      }
      REQUIRE(fake::observe().live_objects == clean.live_objects);
      REQUIRE(fake::current_context() == nullptr);
    }
    CHECK(refused > clean.calls / 4);
  }
  fake::set({});
}

}  // namespace kernlet::test
