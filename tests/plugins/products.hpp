// Matmuls for the real plugins to choose kernels for.
#pragma once

#include <nlohmann/json.hpp>

#include "tests/fake_driver/fake.hpp"
#include "tests/plugins/sessions.hpp"
#include "tests/support/support.hpp"

namespace kernlet::test {

struct Request {
  Shape mnk;
  int32_t dtype = KL_BF16;
  Encoding encoding = {};
  uint32_t flags = 0;
  int32_t x_format = 0;
  uint32_t call_flags = 0;
  std::string kernel = {};
};

// A request's operands, which have no memory until they are given some.
struct Described {
  Described(const check::Session& session, const Request& request) {
    const auto on_device = [&](const Shape& shape) {
      return session.on_device(host_tensor(nullptr, request.dtype, shape), nullptr);
    };
    const Shape& mnk = request.mnk;
    x = on_device({mnk[0], mnk[2]});
    y = on_device({mnk[0], mnk[1]});
    w.view = (request.flags & KL_MATMUL_TRANSPOSE) != 0 ? on_device({mnk[2], mnk[1]}) : on_device({mnk[1], mnk[2]});
    if (request.encoding.format != "dense") w = describe_quantized(w.view, request.encoding);
    options.flags = request.flags;
    options.x_format = request.x_format;
  }

  [[nodiscard]] uint64_t scratch(const check::Session& session) const {
    uint64_t bytes = 0;
    kl::check(kl_matmul_scratch(session.context(), &x, &w, &y, &options, &bytes));
    return bytes;
  }

  // Gives their addresses, in the order that a plan takes them.
  std::vector<void*> give_memory(const check::Session& session) {
    std::vector<void*> addresses;
    const auto take = [&](uint64_t bytes) {
      return addresses.emplace_back(memory.emplace_back(allocate(session, static_cast<int64_t>(bytes))).get());
    };
    x.data = take(4 * element_count(x));
    if (w.format == KL_FORMAT_DENSE) w.view.data = take(4 * element_count(w.view));
    for (kl_buffer& part : w.parts) part.data = part.bytes > 0 ? take(part.bytes) : nullptr;
    y.data = take(4 * element_count(y));
    return addresses;
  }

  std::vector<kl::Memory> memory;
  kl_tensor x{};
  kl_tensor y{};
  kl_quantized w = sized<kl_quantized>();
  kl_matmul_options options = sized<kl_matmul_options>();
};

inline std::vector<fake::Launch> launches_of(const check::Session& session, const Request& request,
                                             const fake::Controls& controls = {}) {
  Described product(session, request);
  product.give_memory(session);
  const kl_call call = session.call(request.kernel, request.call_flags);
  fake::set(controls);
  kl::check(kl_matmul(session.context(), &product.x, &product.w, &product.y, &product.options, &call));
  const fake::Observed observed = fake::observe();
  fake::set({});
  return observed.launches;
}

struct Forced {
  const char* kernel = nullptr;
  const char* tile = nullptr;
  int64_t split_k = 0;
};

struct PlannedLaunch {
  std::string outcome;
  int64_t described_split_k = 0;
  std::vector<fake::Launch> launches = {};
};

inline PlannedLaunch launch_forced(const check::Session& session, const Request& request, const Forced& forced) {
  Described product(session, request);
  const std::vector<void*> addresses = product.give_memory(session);
  kl_plan_options options = sized<kl_plan_options>();
  options.kernel = forced.kernel;
  options.tile = forced.tile;
  options.split_k = forced.split_k;
  kl_plan* plan = nullptr;
  PlannedLaunch result{outcome(
      kl_matmul_plan(session.context(), &product.x, &product.w, &product.y, &product.options, &options, &plan))};
  if (plan == nullptr) return result;
  const std::unique_ptr<kl_plan, decltype(&kl_plan_destroy)> owner(plan, kl_plan_destroy);

  char json[4096];
  uint64_t needed = 0;
  kl::check(kl_plan_describe(plan, json, sizeof(json), &needed));
  result.described_split_k = nlohmann::json::parse(json)["steps"].back()["split_k"];
  const kl_call call = session.call();
  fake::set({});
  kl::check(kl_plan_launch(plan, addresses.data(), std::ssize(addresses), &call));
  result.launches = fake::observe().launches;
  return result;
}

// The last launch that multiplies, without the helpers around it.
inline fake::Launch product_among(const std::vector<fake::Launch>& launches) {
  const auto found = std::find_if(launches.rbegin(), launches.rend(),
                                  [](const auto& each) { return each.kernel.starts_with("matmul_"); });
  REQUIRE(found != launches.rend());
  return *found;
}

inline fake::Launch launch_of(const check::Session& session, const Request& request,
                              const fake::Controls& controls = {}) {
  const auto launches = launches_of(session, request, controls);
  REQUIRE(launches.size() == 1);
  return launches[0];
}

}  // namespace kernlet::test
