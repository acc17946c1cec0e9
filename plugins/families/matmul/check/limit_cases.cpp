// Work at the edge of the memory limit, progress, and cancelling.
#include <future>

#include "core/base/text.hpp"
#include "plugins/families/matmul/check/product.hpp"

namespace kernlet::check {
namespace {

// Quantizes a layer, decodes it and multiplies by it.
class RoundTrip {
 public:
  RoundTrip(kl_context* reference, const Shape& shape, int64_t tokens)
      : values_(Random(1).normals(KL_F16, shape)),
        input_(Random(2).normals(KL_F16, {tokens, shape[1]})),
        encoded_(quantize_on_host(reference, values_.tensor(), {.block_size = 32, .nested = true})),
        decoded_(dequantize_on_host(reference, encoded_.view(), KL_F32)),
        exact_(input_, decoded_, nullptr) {}

  void check(const Session& session, Place place, const kl_call& call) const {
    const GuardedArray x(session, place, values_, 0);
    const GuardedQuantized q(session, place, encoded_.description);
    kl::check(kl_quantize(session.context(), x.tensor(), q.view(), nullptr, &call));
    kl::check(kl_synchronize(session.context(), call.stream));
    expect_same_parts(q.read(), encoded_);

    const GuardedArray back(session, place, KL_F32, values_.shape);
    const GuardedArray input(session, place, input_, 8);
    const GuardedArray y(session, place, KL_F32, {input_.shape[0], values_.shape[0]}, 3);
    kl::check(kl_dequantize(session.context(), q.view(), back.tensor(), nullptr, &call));
    kl::check(kl_matmul(session.context(), input.tensor(), q.view(), y.tensor(), nullptr, &call));
    kl::check(kl_synchronize(session.context(), call.stream));
    expect_same_bytes("the decoded tensor", back.read().bytes, decoded_.bytes);
    exact_.expect_close(y.read());
  }

 private:
  HostArray values_;
  HostArray input_;
  HostQuantized encoded_;
  HostArray decoded_;
  ExactProduct exact_;
};

Session session_within(ContextChoice choice, int64_t limit) {
  choice.memory_limit = std::to_string(limit);
  return Session(create_context(choice));
}

void expect_within_limit(const Session& session) {
  const kl_memory_info info = memory_of(session.context());
  expect(info.peak > 0 && info.peak <= info.limit, "the peak is {} bytes, and the limit {}", info.peak, info.limit);
  kl::check(kl_memory_trim(session.context()));
  const kl_memory_info after = memory_of(session.context());
  expect(after.held + after.peak + after.pinned == 0, "{} bytes are held after a trim", after.held + after.pinned);
}

// From a limit of one byte. Each of the three operations may ask for more once.
void follow_the_advice(const RoundTrip& trip, const ContextChoice& choice, Place place) {
  int64_t limit = 1;
  for (int refusals = 0;; ++refusals) {
    const Session session = session_within(choice, limit);
    try {
      trip.check(session, place, session.call());
      expect(refusals > 0, "a limit of one byte was enough");
      expect_within_limit(session);
      return;
    } catch (const Error& error) {
      if (error.status() != KL_NO_MEMORY || refusals == 3) throw;
      const std::vector<std::string> words = split(error.what(), ' ');  // "... N bytes would do"
      limit = parse_number<int64_t>(words.end()[-4]).value_or(0);
    }
  }
}

void progress_case(const RoundTrip& trip, const Session& session) {
  struct Watcher {
    int64_t done = 0;
    int calls = 0;
    int completions = 0;
    int cancel_at = 0;
    bool rising = true;
  } watcher;
  kl_call call = session.call();
  call.user = &watcher;
  call.progress = [](void* user, int64_t done, int64_t total) -> int32_t {
    Watcher& seen = *static_cast<Watcher*>(user);
    seen.rising = seen.rising && done > seen.done && done <= total;
    seen.done = done == total ? 0 : done;
    seen.completions += done == total ? 1 : 0;
    return ++seen.calls == seen.cancel_at ? 1 : 0;
  };
  trip.check(session, {.on_host = true}, call);
  expect(watcher.rising && watcher.completions == 3, "progress did not rise to its total once for each operation");

  watcher = {.cancel_at = 2};
  kl_status status = KL_OK;
  try {
    trip.check(session, {.on_host = true}, call);
  } catch (const Error& error) {
    status = error.status();
  }
  expect(status == KL_CANCELLED && watcher.calls == 2,
         "the status is {} after {} callbacks; expected KL_CANCELLED after 2", status, watcher.calls);
  trip.check(session, {.on_host = true}, session.call());
}

void run_within_limit(Suite& suite, const ContextChoice& choice, const ProductCase& each) {
  suite.run(each.text() + ", cut to a limit", [&] {
    const Session session = session_within(choice, 1 << 18);
    const PlacedProduct product(suite, session, each);
    product.reset_output();
    kl::check(product.queue(session.call()));
    product.expect_right(product.output());
  });
}

// x's copy or codes do not fit, so the cuts fall inside experts and between them.
void cut_experts_cases(Suite& suite, const ContextChoice& choice) {
  const ProductCase cases[] = {
      {.columns = 333, .encoding = {"dense"}, .output_dtype = KL_F16},
      {.columns = 512, .encoding = {.format = "int4_grouped", .reordered = true}, .flags = KL_MATMUL_ACCUMULATE},
      {.columns = 512, .encoding = {"fp8_e4m3", 128}, .x_encoding = Encoding{"fp8_e4m3", 128}},
      {.columns = 330, .encoding = {"int8"}, .output_dtype = KL_F32, .x_encoding = Encoding{"int8"}, .threshold = 5},
  };
  for (ProductCase each : cases) {
    each.rows = 9;
    each.counts = {0, 3, 700, 0, 130, 1, 166, 0};
    each.tokens = 1000;
    run_within_limit(suite, choice, each);
  }
}

// Decoded whole, these weights would take 4 MB, and neither product can be cut between their rows.
void small_panel_cases(Suite& suite, const ContextChoice& choice) {
  const ProductCase cases[] = {
      {.tokens = 3, .rows = 2048, .columns = 1024, .flags = KL_MATMUL_TRANSPOSE},
      {.tokens = 3, .rows = 1024, .columns = 1000, .counts = {2, 1}},
      {.tokens = 3,
       .rows = 1024,
       .columns = 1024,
       .flags = KL_MATMUL_TRANSPOSE | KL_MATMUL_ACCUMULATE,
       .counts = {1, 2}},
  };
  for (const ProductCase& each : cases) run_within_limit(suite, choice, each);
}

}  // namespace

void limit_cases(Suite& suite, const ContextChoice& choice) {
  const RoundTrip small(suite.reference(), {1501, 512}, 21);
  for (const bool on_host : {false, true}) {
    suite.run(formatted("the smallest limit that is advised, from the {}", on_host ? "host" : "device"),
              [&] { follow_the_advice(small, choice, {.on_host = on_host}); });
  }
  suite.run("scratch cut to what the caller gives", [&] {
    const Session session(create_context(choice));
    const GuardedBytes scratch(session, {.misaligned = true}, 9000, 1);
    kl_call call = session.call("", KL_CALL_NO_ALLOCATION);
    call.scratch = {scratch.locate({}).data, 9000};
    small.check(session, {}, call);
    std::ignore = scratch.read();
    expect(memory_of(session.context()).peak == 0, "the library allocated");
  });
  cut_experts_cases(suite, choice);
  small_panel_cases(suite, choice);
  suite.run("progress and cancelling", [&] { progress_case(small, session_within(choice, 1 << 19)); });
  suite.run("four threads within one limit", [&] {
    const Session session = session_within(choice, 1 << 17);
    std::vector<std::future<void>> threads;
    for (const bool on_host : {false, true, false, true}) {
      threads.push_back(
          std::async(std::launch::async, [&, on_host] { small.check(session, {.on_host = on_host}, session.call()); }));
    }
    for (auto& thread : threads) thread.get();
    expect_within_limit(session);
  });
  suite.run("pieces large enough to pass through pinned buffers", [&] {
    const Session session = session_within(choice, 24 << 20);
    RoundTrip(suite.reference(), {200001, 64}, 29).check(session, {.on_host = true}, session.call());
    expect_within_limit(session);
  });
}

}  // namespace kernlet::check
