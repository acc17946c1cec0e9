// Calls in sequence, in graphs and from several threads, and calls that must be refused.
#include <future>

#include "core/check/cuda_client.hpp"
#include "plugins/families/matmul/check/product.hpp"

namespace kernlet::check {
namespace {

// Quantizes a layer and applies it again and again, each call reading what the one before wrote.
class Chain {
 public:
  static constexpr int64_t kWidth = 1024;
  static constexpr int kLinks = 6;

  Chain(const Session& session, int64_t tokens)
      : session_(session),
        dense_(session, KL_F16, {kWidth, kWidth}),
        weights_(session, dense_.tensor, {.nested = true}),
        states_{DeviceArray(session, KL_F16, {tokens, kWidth}), DeviceArray(session, KL_F16, {tokens, kWidth})} {}

  void set_inputs(uint64_t seed) const {
    Random random(seed);
    dense_.fill(session_, random.normals(KL_F16, {kWidth, kWidth}, 1.0F / 32));
    states_[0].fill(session_, random.normals(KL_F16, {element_count(states_[0].tensor)}));
  }

  // The first product cannot promise that its weights are ready. The later ones can, since it has waited for them.
  void queue(kl_call call, bool overlap) const {
    kl::check(kl_quantize(session_.context(), &dense_.tensor, &weights_.view, nullptr, &call));
    for (int link = 0; link < kLinks; ++link) {
      if (overlap && link == 1) call.flags |= KL_CALL_WEIGHTS_READY;
      kl::check(kl_matmul(session_.context(), &states_[link % 2].tensor, &weights_.view, &states_[1 - link % 2].tensor,
                          nullptr, &call));
    }
  }

  [[nodiscard]] uint64_t scratch_bytes() const {
    uint64_t quantize = 0;
    uint64_t matmul = 0;
    kl::check(kl_quantize_scratch(session_.context(), &dense_.tensor, &weights_.view, nullptr, &quantize));
    kl::check(kl_matmul_scratch(session_.context(), &states_[0].tensor, &weights_.view, &states_[1].tensor, nullptr,
                                &matmul));
    return std::max(quantize, matmul);
  }

  [[nodiscard]] Bytes result() const {
    return states_[0].download(session_, 0, element_count(states_[0].tensor)).bytes;
  }

  // With no overlap, and the library's own scratch.
  [[nodiscard]] Bytes plain_result(uint64_t seed) const {
    set_inputs(seed);
    queue(session_.call(), false);
    return result();
  }

 private:
  const Session& session_;
  DeviceArray dense_;
  DeviceQuantized weights_;
  std::array<DeviceArray, 2> states_;
};

void chain_cases(Suite& suite, const Session& session, int64_t tokens) {
  suite.run(formatted("chained calls with M={}, in the caller's scratch", tokens), [&] {
    const Chain chain(session, tokens);
    const Bytes wanted = chain.plain_result(1);
    expect(chain.plain_result(2) != wanted, "the result does not depend on the inputs");
    const auto bytes = static_cast<int64_t>(chain.scratch_bytes());
    const GuardedBytes scratch(session, {.misaligned = true}, bytes, 1);
    kl_call call = session.call("", KL_CALL_NO_ALLOCATION);
    call.scratch = {scratch.locate({}).data, static_cast<uint64_t>(bytes)};
    chain.set_inputs(1);
    chain.queue(call, true);
    expect_same_bytes("y", chain.result(), wanted);
    std::ignore = scratch.read();
  });
  if (!session.is_gpu()) return;
  suite.run(formatted("a graph of chained calls with M={}, replayed on new inputs", tokens), [&] {
    const Chain chain(session, tokens);
    const Bytes wanted[] = {chain.plain_result(0), chain.plain_result(1)};
    const CudaClient cuda(session.device_id());
    const auto replay = cuda.capture(session.stream(), [&] { chain.queue(session.call(), true); });
    for (int round = 0; round < 4; ++round) {
      chain.set_inputs(round % 2);
      replay();
      expect_same_bytes("y", chain.result(), wanted[round % 2]);
    }
  });
}

void threads_case(const Session& session, int64_t tokens) {
  const Chain first(session, tokens);
  const Chain second(session, tokens);
  const Bytes wanted[] = {first.plain_result(1), second.plain_result(2)};
  first.set_inputs(1);
  second.set_inputs(2);
  session.synchronize();
  const auto on_own_stream = [&](const Chain& chain) {
    const kl::Stream stream = kl::make_stream(session.owner());
    kl_call call = session.call();
    call.stream = stream.get();
    chain.queue(call, true);
    kl::check(kl_synchronize(session.context(), call.stream));
  };
  auto other = std::async(std::launch::async, on_own_stream, std::cref(second));
  on_own_stream(first);
  other.get();
  expect_same_bytes("the first thread's y", first.result(), wanted[0]);
  expect_same_bytes("the second thread's y", second.result(), wanted[1]);
}

// Each kind of product, on sizes at which a GPU splits K.
std::vector<ProductCase> kinds_of_product() {
  const ProductCase plain{.tokens = 24, .rows = 64, .columns = 4096, .encoding = {"int4_grouped"}};
  std::vector<ProductCase> kinds(9, plain);
  kinds[1].encoding.reordered = true;
  kinds[2].encoding = {"dense"};
  kinds[2].flags = KL_MATMUL_ACCUMULATE;
  kinds[3].flags = KL_MATMUL_TRANSPOSE;
  kinds[4].counts = {20, 0, 4};
  kinds[5].x_encoding = kinds[5].encoding = {"int8"};
  kinds[5].threshold = 6;
  kinds[6].x_encoding = kinds[6].encoding = {.format = "fp8_e4m3", .block_size = 128};
  kinds[7].x_encoding = kinds[7].encoding = {"fp8_e4m3"};
  kinds[7].x_is_stored = true;
  kinds[8].place.misaligned = true;
  return kinds;
}

void replay_case(Suite& suite, const Session& session, const ProductCase& each) {
  PlacedProduct product(suite, session, each);
  const auto queue = [&] { kl::check(product.queue(session.call("", KL_CALL_WEIGHTS_READY))); };
  queue();
  const CudaClient cuda(session.device_id());
  const auto replay = cuda.capture(session.stream(), queue);
  for (const uint64_t seed : {1, 2}) {
    product.set_inputs(seed);
    replay();
    product.expect_right(product.output());
  }
  const HostArray first = product.output();
  for (int repeat = 0; repeat < 200; ++repeat) {
    product.reset_output();
    replay();
    expect_same_bytes(formatted("y at repeat {}", repeat), product.output().bytes, first.bytes);
  }
}

void misplaced_pointer_case(Suite& suite, const Session& session) {
  const HostArray values = Random(3).normals(KL_F32, {4096});
  const GuardedQuantized q(session, {}, quantize_on_host(suite.reference(), values.tensor(), {}));
  const HostArray host(KL_F32, values.shape);
  const DeviceArray whole(session, host);
  const DeviceArray half(session, KL_F32, {2048});
  const auto expect_refused = [&](const kl_tensor& y, const char* reason) {
    const kl_call call = session.call();
    const kl_status status = kl_dequantize(session.context(), q.view(), &y, nullptr, &call);
    expect(status == KL_INVALID && std::string_view(kl_last_error()).find(reason) != std::string_view::npos,
           "the status is {} and the message \"{}\"; expected KL_INVALID and \"{}\"", status, kl_last_error(), reason);
  };
  expect_refused(session.on_device(host.tensor(), host.tensor().data), "is host memory");
  expect_refused(host_tensor(whole.tensor.data, KL_F32, values.shape), "marked as host memory");
  expect_refused(session.on_device(host.tensor(), half.tensor.data), "too small");
  expect_same_bytes("the refused output", whole.download(session, 0, values.count()).bytes, host.bytes);
}

}  // namespace

void call_cases(Suite& suite, const Session& session) {
  for (const int64_t tokens : {1, 16, 200}) chain_cases(suite, session, tokens);
  for (const int64_t tokens : {3, 40})
    suite.run(formatted("two threads on one context, with M={}", tokens), [&] { threads_case(session, tokens); });
  if (session.is_gpu()) {
    for (const ProductCase& each : kinds_of_product())
      suite.run(each.text() + ", replayed on new inputs and repeated", [&] { replay_case(suite, session, each); });
    suite.run("pointers that are not where they are marked", [&] { misplaced_pointer_case(suite, session); });
  }
}

}  // namespace kernlet::check
