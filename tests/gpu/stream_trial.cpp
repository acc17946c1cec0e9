#include <sys/mman.h>

#include "core/base/descriptor.hpp"
#include "core/check/bench/timer.hpp"
#include "core/check/fields.hpp"
#include "tests/gpu/stress.hpp"

namespace kernlet::check {
namespace {

constexpr int64_t kPagedPeriod = int64_t{1025} * 8192;  // Whole pages, and no divisor of 2^32.
constexpr int64_t kWindow = 100001;

// The same bytes mapped again and again, so that a huge array takes no memory.
std::shared_ptr<void> repeated(std::span<const std::byte> period, int64_t repeats) {
  const Descriptor file(memfd_create("period", 0));
  expect(write(file.number(), period.data(), period.size()) == std::ssize(period), "cannot make a file in memory");
  const size_t bytes = repeats * period.size();
  void* all = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  expect(all != MAP_FAILED, "cannot reserve {} bytes of addresses", bytes);
  for (int64_t i = 0; i < repeats; ++i) {
    void* place = advance(all, i * std::ssize(period));
    expect(mmap(place, period.size(), PROT_READ, MAP_SHARED | MAP_FIXED, file.number(), 0) == place,
           "cannot map the file");
  }
  return {all, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

// `decoded` gives the values from an index on: at the start, across 2^31 and 2^32, and at the end.
void check_windows(const kl_tensor& x, const kl_compressed_info& info,
                   const std::function<HostArray(int64_t)>& decoded) {
  for (const int64_t wanted : {int64_t{0}, (int64_t{1} << 31) - 5000, (int64_t{1} << 32) - 5000, x.shape[0]}) {
    const int64_t first = std::min(wanted, x.shape[0] - kWindow);
    Distortion(info).add({static_cast<const std::byte*>(x.data) + 2 * first, 2 * kWindow}, decoded(first).bytes);
  }
}

void compare_on_device(const HostArray& period, const kl_tensor& x, const kl_compress_options& options,
                       std::span<const std::byte> wanted) {
  const Session session(create_context({.device = "cuda", .memory_limit = "100%"}));
  const DeviceArray values(session, x.dtype, {x.shape[0]});
  const DeviceArray packed(session, KL_U8, {std::ssize(wanted)});
  const DeviceArray size(session, KL_I64, {1});
  const kl_call call = session.call();
  values.fill(session, period);
  kl::check(kl_compress(session.context(), 1, &values.tensor, &packed.tensor, &size.tensor, &options, &call));
  values.fill(session, HostArray(x.dtype, {kWindow}));
  kl::check(decompress_into(session.context(), packed.tensor, values.tensor, {}, &call));
  session.synchronize();
  Bytes part(32 << 20);
  for (size_t first = 0; first < wanted.size(); first += part.size()) {
    part.resize(std::min(part.size(), wanted.size() - first));
    session.copy(packed.part(static_cast<int64_t>(first), std::ssize(part)), byte_tensor(part));
    expect_same_bytes(formatted("the stream from byte {} on", first), part, wanted.subspan(first, part.size()));
  }
  check_windows(x, describe_compressed(wanted),
                [&](int64_t first) { return values.download(session, first, kWindow); });
  say("the same bytes on the device with no limit");
}

}  // namespace

void stream_trial(int64_t gigabytes) {
  Random random(1);
  const HostArray period = activations(random, KL_BF16, kPagedPeriod);
  const int64_t repeats = divide_up(gigabytes << 30, std::ssize(period.bytes));
  const std::shared_ptr<void> memory = repeated(period.bytes, repeats);
  const kl_tensor x = host_tensor(memory.get(), period.dtype, {repeats * kPagedPeriod - 5});
  const kl_compress_options options = compress_options(0.01, KL_COMPRESS_OF_RMS);

  const Session limited(create_context({.memory_limit = std::to_string(kLimit)}));
  const auto capacity = static_cast<size_t>(worst_size(x));
  const auto room = std::make_unique_for_overwrite<std::byte[]>(capacity);
  std::span<const std::byte> stream;
  const double seconds =
      host_seconds([&] { stream = compress_into(limited.context(), x, options, {room.get(), capacity}); });
  const uint64_t peak = memory_of(limited.context()).peak;
  say("{} values became {} bytes in {:.1f} s, holding {} bytes of the device's memory", x.shape[0], stream.size(),
      seconds, peak);
  expect(peak <= kLimit, "the peak is over the limit");
  expect(x.shape[0] <= UINT32_MAX || stream.size() > UINT32_MAX, "the stream is too short to try offsets of 64 bits");
  check_windows(x, describe_compressed(stream), [&](int64_t first) {
    HostArray window(x.dtype, {kWindow});
    kl::check(decompress_into(limited.context(), byte_tensor(stream), window.tensor(), first));
    return window;
  });
  if (limited.is_gpu()) compare_on_device(period, x, options, stream);
}

}  // namespace kernlet::check
