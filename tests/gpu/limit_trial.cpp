#include <algorithm>

#include "core/check/bench/timer.hpp"
#include "tests/gpu/stress.hpp"

namespace kernlet::check {
namespace {

constexpr int64_t kColumns = 8192;
constexpr int64_t kOutputs = 64;
constexpr int64_t kTokens = 4;
constexpr int64_t kLeftFree = 300'000'000;

// The jobs, with what each gives when all its operands are on the device.
class Jobs {
 public:
  explicit Jobs(int64_t rows)
      : dense_(KL_BF16, {rows, kColumns}),
        decoded_(dense_.dtype, {0}),
        encoded_(describe_quantized(dense_.tensor(), {.nested = true})),
        input_(Random(2).normals(KL_BF16, {kTokens, kColumns})),
        narrow_(quantize_on_host(cpu_context().get(), Random(3).normals(KL_F32, {kOutputs, kColumns}).tensor(), {})),
        period_(Random(1).normals(KL_BF16, {4'000'037}, 0.02F)) {
    const Session session(create_context({.device = "cuda", .memory_limit = "100%"}));
    const kl_call call = session.call();
    const DeviceArray dense(session, dense_.dtype, dense_.shape);
    const DeviceQuantized q(session, dense.tensor, {.nested = true});
    const DeviceArray x(session, input_);
    const DeviceArray y(session, KL_F32, {kTokens, rows});
    const DeviceArray tall(session, KL_F32, {rows, kOutputs});
    const kl_quantized narrow = narrow_.view();
    dense.fill(session, period_);
    kl_call uncut = call;
    kl::check(kl_quantize_scratch(session.context(), &dense.tensor, &q.view, nullptr, &uncut.scratch.bytes));
    const kl::Memory scratch = allocate(session, static_cast<int64_t>(uncut.scratch.bytes));
    uncut.scratch.data = scratch.get();
    kl::check(kl_quantize(session.context(), &dense.tensor, &q.view, nullptr, &uncut));
    kl::check(kl_matmul(session.context(), &x.tensor, &q.view, &y.tensor, nullptr, &call));
    kl::check(kl_matmul(session.context(), &dense.tensor, &narrow, &tall.tensor, nullptr, &call));
    kl::check(kl_dequantize(session.context(), &q.view, &dense.tensor, nullptr, &call));
    encoded_ = q.download(session);
    by_weights_ = y.download(session, 0, kTokens * rows);
    by_tokens_ = tall.download(session, 0, rows * kOutputs);
    decoded_ = dense.download(session, 0, dense_.count());
  }

  // Gives the most device memory in use, as the driver reports it, above what was before.
  int64_t run(const Session& session) {
    struct Watch {
      kl_context* context;
      uint64_t least_free;
    } watch{session.context(), memory_of(session.context()).free};
    const uint64_t free_before = watch.least_free;
    kl_call call = session.call();
    call.user = &watch;
    call.progress = [](void* user, int64_t /*done*/, int64_t /*total*/) {
      Watch& seen = *static_cast<Watch*>(user);
      seen.least_free = std::min(seen.least_free, memory_of(seen.context).free);
      return 0;
    };
    const auto timed = [&](const char* name, const std::function<void()>& job) {
      say("  {}: {:.2f} s", name, host_seconds(job));
    };

    repeat_into(dense_.bytes, period_.bytes);
    const kl_tensor dense = dense_.tensor();
    const HostQuantized result(encoded_.description);
    const kl_quantized q = result.view();
    timed("quantize", [&] { kl::check(kl_quantize(session.context(), &dense, &q, nullptr, &call)); });
    expect_same_parts(result, encoded_);
    timed("matmul of it as x",
          [&] { expect_near(multiply_on_host(session.context(), dense_, narrow_.view(), KL_F32, &call), by_tokens_); });
    timed("matmul of it as w",
          [&] { expect_near(multiply_on_host(session.context(), input_, q, KL_F32, &call), by_weights_); });
    timed("dequantize", [&] { kl::check(kl_dequantize(session.context(), &q, &dense, nullptr, &call)); });
    expect_same_bytes("the decoded tensor", dense_.bytes, decoded_.bytes);
    return static_cast<int64_t>(free_before - watch.least_free);
  }

 private:
  static void expect_near(const HostArray& got, const HostArray& wanted) {
    const double error = relative_error(got.tensor(), wanted.tensor());
    expect(error < 1e-5, "the product differs from the uncut one by {}", error);
  }

  HostArray dense_;
  HostArray decoded_;
  HostQuantized encoded_;
  HostArray input_;
  HostQuantized narrow_;
  HostArray period_;
  HostArray by_weights_{KL_F32, {0}};
  HostArray by_tokens_{KL_F32, {0}};
};

}  // namespace

void limit_trial(int64_t gigabytes) {
  Jobs jobs((gigabytes << 30) / (2 * kColumns));
  const kl::Context observer = create_context({.device = "cuda"});
  const uint64_t free_before = memory_of(observer.get()).free;
  const Session limited(create_context({.device = "cuda", .memory_limit = std::to_string(kLimit)}));
  kl::check(kl_context_warm(limited.context()));
  say("a warmed context takes {} bytes, outside its limit", free_before - memory_of(observer.get()).free);
  say("{} GiB under a limit of 256 MiB", gigabytes);
  const int64_t peak = jobs.run(limited);
  say("  peak: {} bytes by the driver, {} by the library", peak, memory_of(limited.context()).peak);
  expect(peak <= kLimit, "the peak is over the limit");

  kl::check(kl_memory_trim(limited.context()));
  const kl::Memory taken = allocate(limited, static_cast<int64_t>(memory_of(limited.context()).free) - kLeftFree);
  say("the same with no setting, and {} bytes free", memory_of(limited.context()).free);
  say("  peak: {} bytes by the driver", jobs.run(Session(create_context({.device = "cuda"}))));
}

}  // namespace kernlet::check
