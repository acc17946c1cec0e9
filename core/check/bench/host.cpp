// Work on host tensors, whose speed is the link's.
#include "core/check/bench.hpp"
#include "core/check/bench/timer.hpp"
#include "core/check/compare.hpp"
#include "core/check/random.hpp"

namespace kernlet::check {
namespace {

constexpr int64_t kColumns = 4096;
constexpr int64_t kPeriodRows = 61;
constexpr int64_t kOutputs = 64;
constexpr int64_t kMostCopyBytes = int64_t{256} << 20;

class HostMemory {
 public:
  HostMemory(const Session& session, bool pinned) : session_(session), pinned_(pinned) {}

  void* take(uint64_t bytes) {
    if (!pinned_) return ordinary_.emplace_back(bytes).data();
    return owned_.emplace_back(kl::allocate(session_.owner(), KL_CPU, bytes)).get();
  }

 private:
  const Session& session_;
  bool pinned_;
  std::vector<Bytes> ordinary_;
  std::vector<kl::Memory> owned_;
};

// The last period of a tensor that has a whole number of them.
std::span<const std::byte> last_bytes(const kl_tensor& tensor, size_t count) {
  return std::span(static_cast<const std::byte*>(tensor.data), element_count(tensor) * element_bytes(tensor.dtype))
      .last(count);
}

}  // namespace

HostRates bench_host(const Session& session, bool pinned, int64_t bytes) {
  const int64_t rows = round_up(bytes / (2 * kColumns), kPeriodRows);
  bytes = rows * kColumns * 2;
  HostMemory memory(session, pinned);
  const kl_tensor dense = host_tensor(memory.take(bytes), KL_BF16, {rows, kColumns});
  const kl_tensor y = host_tensor(memory.take(rows * kOutputs * 4), KL_F32, {rows, kOutputs});
  kl_quantized q = describe_quantized(dense, {});
  for (kl_buffer& part : q.parts) part.data = memory.take(part.bytes);

  const auto rate = [&](const std::function<void()>& work) {
    work();
    return static_cast<double>(bytes) / median_of(5, [&] { return host_seconds(work); });
  };
  HostRates rates;
  {
    const DeviceArray on_device(session, KL_BF16,
                                {std::max<int64_t>(1, std::min(kMostCopyBytes, bench_room(session)) / 2)});
    const auto copy_all = [&](bool up) {
      for (int64_t first = 0, step = on_device.tensor.shape[0]; first < bytes / 2; first += step) {
        const kl_tensor part = on_device.part(0, std::min(step, bytes / 2 - first));
        const kl_tensor host = host_tensor(advance(dense.data, 2 * first), KL_BF16, {part.shape[0]});
        session.copy(up ? host : part, up ? part : host);
      }
    };
    rates.upload = rate([&] { copy_all(true); });
    rates.download = rate([&] { copy_all(false); });
  }

  Random random(1);
  const kl::Context reference = cpu_context();
  const HostArray period = random.normals(KL_BF16, {kPeriodRows, kColumns});
  const HostArray decoded =
      dequantize_on_host(reference.get(), quantize_on_host(reference.get(), period.tensor(), {}).view(), KL_BF16);
  const HostQuantized weights =
      quantize_on_host(reference.get(), random.normals(KL_F32, {kOutputs, kColumns}).tensor(), {});
  const kl_quantized w = weights.view();
  repeat_into({static_cast<std::byte*>(dense.data), static_cast<size_t>(bytes)}, period.bytes);

  const kl_call call = session.call();
  rates.quantize = rate([&] { kl::check(kl_quantize(session.context(), &dense, &q, nullptr, &call)); });
  rates.dequantize = rate([&] { kl::check(kl_dequantize(session.context(), &q, &dense, nullptr, &call)); });
  expect_same_bytes("the decoded tensor", last_bytes(dense, decoded.bytes.size()), decoded.bytes);
  rates.matmul = rate([&] { kl::check(kl_matmul(session.context(), &dense, &w, &y, nullptr, &call)); });
  HostArray last_outputs(KL_F32, {kPeriodRows, kOutputs});
  std::ranges::copy(last_bytes(y, last_outputs.bytes.size()), last_outputs.bytes.begin());
  ExactProduct(decoded, dequantize_on_host(reference.get(), w, KL_F32), nullptr).expect_close(last_outputs);
  return rates;
}

}  // namespace kernlet::check
