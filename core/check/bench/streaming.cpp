// Work whose speed is the memory's: the codecs, and a plain copy to compare them with.
#include "core/check/bench.hpp"
#include "core/check/bench/timer.hpp"
#include "core/check/compare.hpp"
#include "core/check/encodings.hpp"

namespace kernlet::check {
namespace {

constexpr int64_t kSampleRows = 128;
constexpr int64_t kCopyBytes = int64_t{512} << 20;

double bytes_per_second(const Session& session, Replay replay, double bytes, const std::function<void()>& queue) {
  const int calls = session.is_gpu() ? 10 : 1;
  return bytes * calls / median_seconds(session, replay, [&] {
           for (int i = 0; i < calls; ++i) queue();
         });
}

}  // namespace

int64_t bench_room(const Session& session) {
  kl::check(kl_memory_trim(session.context()));
  const kl_memory_info info = memory_of(session.context());
  return static_cast<int64_t>(std::min(info.free / 4 * 3, info.limit != 0 ? info.limit : info.free));
}

// The codes take at most a byte a value, and scales and scratch a quarter.
int64_t codec_bytes(int32_t dtype, const Shape& shape) {
  return element_count(shape) * (4 * element_bytes(dtype) + 5) / 4;
}

CodecRates bench_codec(const Session& session, int32_t dtype, const Shape& shape, const Encoding& encoding) {
  const DeviceArray dense(session, dtype, shape);
  const DeviceQuantized q(session, dense.tensor, encoding);
  const int64_t count = element_count(shape);
  const auto bytes = static_cast<double>(count * element_bytes(dtype) + stored_bytes(q.view));
  const kl::Context reference = cpu_context();
  kl_call call = session.call("", KL_CALL_NO_ALLOCATION);
  Random random(1);

  CodecRates rates;
  HostQuantized wanted(describe_quantized(host_tensor(nullptr, dtype, shape), encoding));
  if (can_encode(encoding)) {
    dense.fill(session, random.normals(dtype, {std::min(kPeriod, count)}, 0.02F));
    HostArray values = dense.download(session, 0, count);
    values.shape = shape;
    wanted = quantize_on_host(reference.get(), values.tensor(), encoding);
    kl::check(kl_quantize_scratch(session.context(), &dense.tensor, &q.view, nullptr, &call.scratch.bytes));
    const kl::Memory scratch = allocate(session, static_cast<int64_t>(call.scratch.bytes));
    call.scratch.data = scratch.get();
    rates.quantize = bytes_per_second(session, Replay::kGraph, bytes, [&] {
      kl::check(kl_quantize(session.context(), &dense.tensor, &q.view, nullptr, &call));
    });
    expect_same_parts(q.download(session), wanted);
    call.scratch = {};
  } else {
    const HostArray rows = random.normals(dtype, {std::min(kSampleRows, shape[0]), shape[1]}, 0.02F);
    const HostQuantized sample = sample_weights(reference.get(), rows, encoding, random);
    for (int role = 0; role < KL_MAX_PARTS; ++role) repeat_into(wanted.parts[role], sample.parts[role]);
    q.upload(session, wanted);
  }
  rates.dequantize = bytes_per_second(session, Replay::kGraph, bytes, [&] {
    kl::check(kl_dequantize(session.context(), &q.view, &dense.tensor, nullptr, &call));
  });
  expect_same_values(dense.download(session, 0, count), dequantize_on_host(reference.get(), wanted.view(), dtype));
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
