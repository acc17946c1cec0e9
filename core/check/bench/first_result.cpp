#include <nlohmann/json.hpp>

#include "core/base/settings.hpp"
#include "core/check/bench.hpp"
#include "core/check/bench/timer.hpp"
#include "core/check/compare.hpp"
#include "core/check/cuda_client.hpp"
#include "core/check/random.hpp"

namespace kernlet::check {
namespace {

// The GPU that a context would take, found without making one.
std::optional<int> gpu_for(const std::string& device) {
  auto options = sized<kl_context_options>();
  options.device = device.c_str();
  const Settings settings = resolve_settings(options);
  if (settings.device == DeviceChoice::kCpu) return std::nullopt;
  const auto system = nlohmann::json::parse(describe(nullptr, "system"));
  for (const auto& gpu : system["devices"]) {
    const int id = gpu["id"];
    if (!gpu["plugin"].is_null() && (settings.device == DeviceChoice::kAuto || id == settings.device_id)) return id;
  }
  return std::nullopt;
}

}  // namespace

std::optional<double> bench_first_result(ContextChoice choice) {
  const std::optional<int> gpu = gpu_for(choice.device);
  if (!gpu) return std::nullopt;
  Random random(1);
  const kl::Context reference = cpu_context();
  const HostQuantized weights = quantize_on_host(reference.get(), random.normals(KL_F32, {1024, 1024}).tensor(), {});
  const HostArray input = random.normals(KL_BF16, {1, 1024});
  const HostArray output(KL_BF16, {1, 1024});
  const kl_quantized w = weights.view();
  const kl_tensor x = input.tensor();
  const kl_tensor y = output.tensor();

  choice.device = formatted("cuda:{}", *gpu);
  const CudaClient ready(*gpu);
  kl::Context context = kl::Context::adopt(nullptr);  // It is destroyed after the clock has stopped.
  const double seconds = host_seconds([&] {
    context = create_context(choice);
    kl::check(kl_matmul(context.get(), &x, &w, &y, nullptr, nullptr));
  });
  ExactProduct(input, dequantize_on_host(reference.get(), w, KL_F32), nullptr).expect_close(output);
  return seconds;
}

}  // namespace kernlet::check
