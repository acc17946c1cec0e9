// Plans: every split-K that a kernel accepts, and one plan on other buffers, in several threads and in a graph.
#include <future>

#include "core/check/cuda_client.hpp"
#include "plugins/families/matmul/check/product.hpp"

namespace kernlet::check {
namespace {

void split_cases(Suite& suite, const Session& session, const ProductCase& each) {
  const PlacedProduct product(suite, session, each);
  for (const std::string& kernel : product.kernels()) {
    for (const int64_t split_k : {1, 2, 3, 5, 8}) {
      product.reset_output();
      const kl_status status = product.queue_split(session.call(kernel), split_k);
      if (status == KL_UNSUPPORTED) continue;
      suite.run(formatted("{}, split {} ways on {}", each.text(), split_k, kernel), [&] {
        kl::check(status);
        product.expect_right(product.output());
      });
    }
  }
}

// A layer's input and output, and what a plain call gives for them.
struct Activations {
  Activations(const Session& session, const kl_quantized& w, int64_t tokens, uint64_t seed)
      : x(session, Random(seed).normals(KL_BF16, {tokens, w.view.shape[1]})),
        y(session, KL_BF16, {tokens, w.view.shape[0]}) {
    const kl_call call = session.call();
    kl::check(kl_matmul(session.context(), &x.tensor, &w, &y.tensor, nullptr, &call));
    wanted = take_output(session);
    addresses.add(&x.tensor);
    addresses.add(&w);
    addresses.add(&y.tensor);
  }

  [[nodiscard]] Bytes take_output(const Session& session) const {
    const HostArray output = y.download(session, 0, element_count(y.tensor));
    y.fill(session, HostArray(KL_BF16, output.shape));
    session.synchronize();
    return output.bytes;
  }

  DeviceArray x;
  DeviceArray y;
  Addresses addresses;
  Bytes wanted;
};

void shared_plan_case(Suite& suite, const Session& session, int64_t tokens) {
  const HostArray dense = Random(1).normals(KL_F32, {256, 2048});
  const GuardedQuantized w(session, {}, quantize_on_host(suite.reference(), dense.tensor(), {"int4_grouped"}));
  const std::array<Activations, 2> both = {Activations(session, *w.view(), tokens, 2),
                                           Activations(session, *w.view(), tokens, 3)};
  kl_plan* made = nullptr;
  kl::check(kl_matmul_plan(session.context(), &both[0].x.tensor, w.view(), &both[0].y.tensor, nullptr, nullptr, &made));
  const kl::Plan plan(made);
  const auto on_own_stream = [&](const Activations& own) {
    const kl::Stream stream = kl::make_stream(session.owner());
    kl_call call = session.call();
    call.stream = stream.get();
    for (int repeat = 0; repeat < (session.is_gpu() ? 100 : 3); ++repeat)
      kl::check(launch(session, plan.get(), own.addresses, call));
    kl::check(kl_synchronize(session.context(), call.stream));
  };
  auto other = std::async(std::launch::async, on_own_stream, std::cref(both[1]));
  on_own_stream(both[0]);
  other.get();
  for (const Activations& each : both) expect_same_bytes("a thread's y", each.take_output(session), each.wanted);
  if (!session.is_gpu()) return;

  const CudaClient cuda(session.device_id());
  const auto replay = cuda.capture(session.stream(), [&] {
    const kl_call call = session.call();
    for (const Activations& each : both)
      kl::check(kl_plan_launch(plan.get(), each.addresses.all.data(), std::ssize(each.addresses.all), &call));
  });
  replay();
  for (const Activations& each : both) expect_same_bytes("a graph's y", each.take_output(session), each.wanted);
}

}  // namespace

void plan_cases(Suite& suite, const Session& session) {
  for (const int64_t tokens : {1, 40}) {
    suite.run(formatted("one plan on other buffers, with M={}", tokens),
              [&] { shared_plan_case(suite, session, tokens); });
  }
  if (!session.is_gpu()) return;
  // The shorter K has fewer steps than some splits have blocks, and the longer does not divide evenly.
  for (const int64_t columns : {512, 2304}) {
    const ProductCase plain{.tokens = 9, .rows = 136, .columns = columns, .encoding = {"dense"}};
    std::vector<ProductCase> kinds(8, plain);
    kinds[1].encoding = {"int4_grouped"};
    kinds[2].encoding = {"nf4"};
    kinds[3].x_encoding = kinds[3].encoding = {.format = "fp8_e4m3", .block_size = 128};
    kinds[4].x_encoding = kinds[4].encoding = {"int8"};
    kinds[5] = {.tokens = 70,
                .rows = 133,
                .columns = columns,
                .encoding = {"q6_k"},
                .dtype = KL_BF16,
                .output_dtype = KL_F32,
                .counts = {3, 0, 67}};
    kinds[6] = {.tokens = 9,
                .rows = 133,
                .columns = columns + 3,
                .encoding = {"dense"},
                .place = {.exact = true},
                .gap = 5,
                .output_dtype = KL_F16,
                .flags = KL_MATMUL_ACCUMULATE};
    kinds[7] = {.tokens = 9,
                .rows = 133,
                .columns = columns + 3,
                .encoding = {"dense"},
                .place = {.exact = true},
                .gap = 3,
                .flags = KL_MATMUL_TRANSPOSE};
    for (const ProductCase& each : kinds) split_cases(suite, session, each);
  }
}

}  // namespace kernlet::check
