// A sparse product from host memory that is far larger than the memory limit.
#include "core/check/bench/timer.hpp"
#include "core/check/sparse_data.hpp"
#include "tests/gpu/stress.hpp"

namespace kernlet::check {

// b and c have half of the bytes each. The columns of b repeat, so those of c must repeat the exact product's.
void sparse_trial(int64_t gigabytes) {
  constexpr int64_t kRows = 1024;
  constexpr int64_t kDepth = 4096;
  constexpr int64_t kPeriod = 1009;
  const int64_t columns = (gigabytes << 29) / kDepth;
  Random random(1);
  const Entries entries = random_entries(random, kRows, kDepth, 8, [](int64_t) { return 0.05; });
  const HostArray values = random_array(random, KL_I8, {entries.count(), 8});
  const HostArray period = random_array(random, KL_I8, {kDepth, kPeriod});
  const HostArray wanted = array_of(KL_I32, {kRows, kPeriod},
                                    exact_spmm(entries, {1, kPeriod, numbers_of(values), numbers_of(period)}).values);
  const auto row_of = [](auto& array, int64_t row) {
    const int64_t bytes = array.shape[1] * element_bytes(array.dtype);
    return std::span(array.bytes).subspan(row * bytes, bytes);
  };
  HostArray dense(KL_I8, {kDepth, columns});
  for (int64_t row = 0; row < kDepth; ++row) repeat_into(row_of(dense, row), row_of(period, row));
  const HostArray product(KL_I32, {kRows, columns});

  const kl::Context context = create_context({.device = "cuda", .memory_limit = std::to_string(kLimit)});
  const kl_sparse a = entries.with(values.tensor());
  const kl_tensor b = dense.tensor();
  const kl_tensor c = product.tensor();
  const double seconds = host_seconds([&] { kl::check(kl_spmm(context.get(), &a, &b, &c, nullptr, nullptr)); });
  say("SpMM of {} GiB under a limit of 256 MiB: {:.2f} s, with a peak of {} bytes", gigabytes, seconds,
      memory_of(context.get()).peak);
  expect(memory_of(context.get()).peak <= kLimit, "the peak is over the limit");
  Bytes repeated(row_of(product, 0).size());
  for (int64_t row = 0; row < kRows; ++row) {
    repeat_into(repeated, row_of(wanted, row));
    expect_same_bytes(formatted("row {}", row), row_of(product, row), repeated);
  }
}

}  // namespace kernlet::check
