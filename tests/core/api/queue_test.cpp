// Queued copies, events and graphs, on the CPU and on the fake driver.
#include "core/check/session.hpp"
#include "tests/fake_driver/fake.hpp"
#include "tests/support/support.hpp"

namespace kernlet::test {

TEST_CASE("bytes are filled and copied in the order of a stream") {
  const kl::Context context = GENERATE(cpu_context(), stub_context(fake::kA100));
  const kl::Stream stream = kl::make_stream(context);
  const kl::Memory memory = kl::allocate(context, context.on_device({}).device, 8);
  auto* bytes = static_cast<char*>(memory.get());
  std::string text = "abcdefgh";
  void* event = nullptr;
  REQUIRE(kl_event_create(context.get(), &event) == KL_OK);

  CHECK(kl_queue_copy(context.get(), text.data(), bytes, 8, stream.get()) == KL_OK);
  CHECK(kl_queue_fill(context.get(), '-', bytes + 1, 2, stream.get()) == KL_OK);
  CHECK(kl_queue_copy(context.get(), bytes, bytes + 5, 3, stream.get()) == KL_OK);
  CHECK(kl_queue_copy(context.get(), bytes, text.data(), 8, stream.get()) == KL_OK);
  CHECK(kl_event_record(context.get(), event, stream.get()) == KL_OK);
  CHECK(kl_queue_wait(context.get(), event, nullptr) == KL_OK);
  CHECK(kl_event_synchronize(context.get(), event) == KL_OK);
  CHECK(text == "a--dea--");
  CHECK(kl_event_destroy(context.get(), event) == KL_OK);

  CHECK(kl_queue_copy(context.get(), nullptr, nullptr, 0, stream.get()) == KL_OK);
  CHECK_THAT(outcome(kl_queue_copy(context.get(), nullptr, bytes, 8, nullptr)), has("from is NULL; expected 8 bytes"));
  CHECK_THAT(outcome(kl_queue_copy(context.get(), bytes, bytes + 2, 3, nullptr)), has("overlaps from"));
  CHECK_THAT(outcome(kl_queue_fill(context.get(), 256, bytes, 8, nullptr)), has("value is 256; expected 0 to 255"));
}

TEST_CASE("a capture that fails ends, and leaves nothing behind") {
  const kl::Context context = stub_context(fake::kH100);
  const kl::Stream stream = kl::make_stream(context);
  const auto succeed = [](void*) -> kl_status { return KL_OK; };
  const auto give_up = [](void*) { return kl_fail(KL_CANCELLED, "own", "no more"); };
  const int64_t objects = fake::observe().live_objects;
  void* graph = &graph;

  CHECK_THAT(outcome(kl_graph_capture(context.get(), stream.get(), give_up, nullptr, &graph)), has("own: no more"));
  CHECK(graph == nullptr);
  CHECK_THAT(outcome(kl_graph_capture(context.get(), nullptr, succeed, nullptr, &graph)), has("the default one"));
  CHECK_THAT(outcome(kl_graph_launch(context.get(), nullptr, stream.get())), has("graph is NULL"));
  CHECK_THAT(outcome(kl_event_record(context.get(), nullptr, stream.get())), has("event is NULL"));
  CHECK(kl_graph_capture(cpu_context().get(), nullptr, succeed, nullptr, &graph) == KL_UNSUPPORTED);

  REQUIRE(kl_graph_capture(context.get(), stream.get(), succeed, nullptr, &graph) == KL_OK);
  CHECK(kl_graph_launch(context.get(), graph, stream.get()) == KL_OK);
  CHECK(kl_graph_destroy(context.get(), graph) == KL_OK);
  CHECK(fake::observe().live_objects == objects);
}

}  // namespace kernlet::test
