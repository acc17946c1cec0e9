// Work whose speed is the memory's: the codecs, and a plain copy to compare them with.
#include "core/check/bench.hpp"
#include "core/check/bench/timer.hpp"
#include "core/check/compare.hpp"
#include "core/check/random.hpp"

namespace kernlet::check {
namespace {

constexpr int64_t kPeriod = 4'000'037;
constexpr int64_t kCopyBytes = int64_t{512} << 20;

double bytes_per_second(const Session& session, Replay replay, double bytes, const std::function<void()>& queue) {
  const int calls = session.is_gpu() ? 10 : 1;
  return bytes * calls / median_seconds(session, replay, [&] {
           for (int i = 0; i < calls; ++i) queue();
         });
}

}  // namespace

int64_t bench_room(const Session& session) {
  throw_if_failed(kl_memory_trim(session.context()));
  const kl_memory_info info = memory_of(session.context());
  return static_cast<int64_t>(std::min(info.free / 4 * 3, info.limit != 0 ? info.limit : info.free));
}

// The codes take half a byte a value, and scales and scratch at most a quarter.
int64_t codec_bytes(int32_t dtype, const Shape& shape) {
  return element_count(shape) * (4 * element_bytes(dtype) + 3) / 4;
}

CodecRates bench_codec(const Session& session, int32_t dtype, const Shape& shape, const Encoding& encoding) {
  const DeviceArray dense(session, dtype, shape);
  dense.fill(session, Random(1).normals(dtype, {kPeriod}, 0.02F));
  const DeviceQuantized q(session, dense.tensor, encoding);
  const int64_t count = element_count(shape);
  const ContextHandle reference = cpu_context();
  const HostQuantized wanted = quantize_on_host(reference.get(), dense.download(session, 0, count).tensor(), encoding);

  kl_call call = session.call("", KL_CALL_NO_ALLOCATION);
  throw_if_failed(kl_quantize_scratch(session.context(), &dense.tensor, &q.view, nullptr, &call.scratch.bytes));
  const DeviceMemory scratch = allocate(session, static_cast<int64_t>(call.scratch.bytes));
  call.scratch.data = scratch.get();
  const auto bytes = static_cast<double>(count * element_bytes(dtype) + stored_bytes(q.view));

  CodecRates rates;
  rates.quantize = bytes_per_second(session, Replay::kGraph, bytes, [&] {
    throw_if_failed(kl_quantize(session.context(), &dense.tensor, &q.view, nullptr, &call));
  });
  expect_same_parts(q.download(session), wanted);
  rates.dequantize = bytes_per_second(session, Replay::kGraph, bytes, [&] {
    throw_if_failed(kl_dequantize(session.context(), &q.view, &dense.tensor, nullptr, &call));
  });
  expect_same_bytes("y", dense.download(session, 0, count).bytes,
                    dequantize_on_host(reference.get(), wanted.view(), dtype).bytes);
  return rates;
}

double bench_copy(const Session& session) {
  const int64_t count = std::max<int64_t>(1, std::min(kCopyBytes, bench_room(session) / 2) / 4);
  const DeviceArray from(session, KL_F32, {count});
  const DeviceArray to(session, KL_F32, {count});
  from.fill(session, Random(1).normals(KL_F32, {kPeriod}));
  // In a graph a copy is slower, which would flatter the kernels.
  return bytes_per_second(session, Replay::kEager, 8.0 * static_cast<double>(count),
                          [&] { session.copy(from.tensor, to.tensor); });
}

}  // namespace kernlet::check
