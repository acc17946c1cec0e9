#include "core/check/bench.hpp"
#include "core/check/bench/timer.hpp"
#include "core/check/distortion.hpp"

namespace kernlet::check {
namespace {

constexpr int64_t kCheckedValues = 1 << 18;

// One copy of the array, with its stream.
struct Copy {
  Copy(const Session& session, const HostArray& period, const Shape& shape)
      : values(session, period.dtype, shape),
        packed(session, KL_U8, {worst_size(values.tensor)}),
        size(session, KL_I64, {1}) {
    values.fill(session, period);
  }

  DeviceArray values;
  DeviceArray packed;
  DeviceArray size;
};

}  // namespace

CompressorRates bench_compressor(const Session& session, const CompressorProblem& problem) {
  const int64_t size = element_bytes(problem.period.dtype);
  // The high level sees the field's own axes, of which the first is lengthened.
  Shape shape = problem.flags != 0 && !problem.period.shape.empty() ? problem.period.shape : Shape{1};
  shape[0] = 1;
  shape[0] = std::max<int64_t>(problem.bytes / size / element_count(shape), 1);
  const int64_t count = element_count(shape);
  const int64_t rotated = std::min(kRotatedBytes, bench_room(session) / 3);
  std::vector<Copy> copies;
  do {
    copies.emplace_back(session, problem.period, shape);
  } while (session.is_gpu() && std::ssize(copies) * problem.bytes < rotated);
  const Copy& last = copies.back();
  const int64_t checked = std::min(kCheckedValues, count);
  const HostArray original = last.values.download(session, count - checked, checked);

  const kl_compress_options relative = compress_options(1e-3, KL_COMPRESS_OF_RANGE | problem.flags, problem.fill);
  const double bound =
      describe_compressed(compress_on_host(cpu_context().get(), problem.period.tensor(), relative)).bound;
  const kl_compress_options absolute = compress_options(bound, problem.flags, problem.fill);
  kl_call call = session.call("", KL_CALL_NO_ALLOCATION);
  kl::check(kl_compress_scratch(session.context(), 1, &last.values.tensor, &last.packed.tensor, &last.size.tensor,
                                &relative, &call.scratch.bytes));
  const kl::Memory scratch = allocate(session, static_cast<int64_t>(call.scratch.bytes));
  call.scratch.data = scratch.get();

  const auto rate_of = [&](const auto& operation) {
    return static_cast<double>(count * size * std::ssize(copies)) / median_seconds(session, Replay::kGraph, [&] {
             for (const Copy& copy : copies) kl::check(operation(copy));
           });
  };
  const auto compress_rate = [&](const kl_compress_options& options) {
    return rate_of([&](const Copy& copy) {
      return kl_compress(session.context(), 1, &copy.values.tensor, &copy.packed.tensor, &copy.size.tensor, &options,
                         &call);
    });
  };
  CompressorRates rates;
  rates.compress_with_range = compress_rate(relative);
  rates.compress = compress_rate(absolute);
  last.values.fill(session, HostArray(problem.period.dtype, {checked}));
  rates.decompress = rate_of([&](const Copy& copy) {
    return decompress_into(session.context(), copy.packed.tensor, copy.values.tensor, {}, &call);
  });
  session.synchronize();

  auto info = sized<kl_compressed_info>();
  const HostArray header =
      last.packed.download(session, 0, std::min<int64_t>(KL_LARGEST_STREAM_HEADER, last.packed.tensor.shape[0]));
  kl::check(kl_compressed_describe(header.bytes.data(), last.packed.tensor.shape[0], &info));
  rates.ratio = static_cast<double>(count * size) / static_cast<double>(info.stream_bytes);
  Distortion(info).add(original.bytes, last.values.download(session, count - checked, checked).bytes);
  return rates;
}

}  // namespace kernlet::check
