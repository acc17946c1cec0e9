// Compressing and decompressing give the reference's bytes, and those keep the promise.
#include "core/check/cuda_client.hpp"
#include "core/check/fields.hpp"
#include "plugins/families/compress/check/cases.hpp"

namespace kernlet::check {
namespace {

struct CompressCase {
  std::string name;
  HostArray values;
  kl_compress_options options;
  Place place = {};
};

// An array in the session's memory, with room for its stream.
struct Placed {
  Placed(const Session& session, Place place, const HostArray& values, int64_t capacity)
      : x(session, place, values),
        memory(session, place, capacity, place.on_host ? 1 : 4),
        packed(memory.locate(host_tensor(nullptr, KL_U8, {capacity}))) {}

  GuardedArray x;
  GuardedBytes memory;
  kl_tensor packed;
};

std::vector<int64_t> read_sizes(const GuardedArray& sizes) {
  const HostArray stored = sizes.read();
  std::vector<int64_t> result(stored.count());
  std::ranges::copy(stored.bytes, std::as_writable_bytes(std::span(result)).begin());
  return result;
}

Bytes reference_stream(Suite& suite, const HostArray& values, const kl_compress_options& options) {
  auto call = sized<kl_call>();
  call.kernel = "compress_reference";
  return compress_on_host(suite.reference(), values.tensor(), options, &call);
}

void run_case(Suite& suite, const Session& session, const CompressCase& each) {
  const Place place = suite.place(each.place);
  const std::string name =
      formatted("{} of {}, {} values", each.name, dtype_name(each.values.dtype), each.values.count());
  const Bytes wanted = reference_stream(suite, each.values, each.options);
  const HostArray decoded = decompress_on_host(suite.reference(), wanted);
  suite.run("the promise for " + name,
            [&] { Distortion(describe_compressed(wanted)).add(each.values.bytes, decoded.bytes); });

  // The stream's memory has not a byte to spare.
  suite.run_on_each(kernels_for(session, {}, {"summarize", "find_bound", "compress", "finish_stream"}),
                    "compress " + name, [&](const std::string& kernel) {
                      const Placed placed(session, place, each.values, std::ssize(wanted));
                      const GuardedArray size(session, place, KL_I64, {1});
                      const kl_call call = session.call(kernel);
                      kl::check(queue<kl_compress, kl_compress_plan>(session, call, int64_t{1}, placed.x.tensor(),
                                                                     &placed.packed, size.tensor(), &each.options));
                      session.synchronize();
                      expect(read_sizes(size)[0] == std::ssize(wanted), "the size is {}; expected {}",
                             read_sizes(size)[0], wanted.size());
                      expect_same_bytes("the stream", placed.memory.read(), wanted);
                    });

  suite.run_on_each(session.kernels("decompress"), "decompress " + name, [&](const std::string& kernel) {
    const Placed placed(session, place, each.values, std::ssize(wanted));
    placed.memory.write(wanted);
    const int64_t count = decoded.count();
    const int64_t size = element_bytes(decoded.dtype);
    const auto check_range = [&](std::optional<int64_t> start, int64_t length) {
      const GuardedArray y(session, place, decoded.dtype, {length});
      const kl_call call = session.call(kernel);
      kl::check(decompress_into(session.context(), placed.packed, *y.tensor(), start, &call));
      session.synchronize();
      expect_same_bytes(formatted("{} values from {} on", length, start.value_or(0)), y.read().bytes,
                        std::span(decoded.bytes).subspan(start.value_or(0) * size, length * size));
    };
    check_range({}, count);
    Random random(count);
    const int64_t start = random.below(count + 1);
    check_range(start, random.below(count - start + 1));
    check_range(count / 2, std::min<int64_t>(count, 1));
  });
}

std::vector<CompressCase> cases_of(int32_t dtype, bool small_only) {
  Random random(dtype);
  const auto mixed = [&](int64_t count) { return mixed_field(random, dtype, count); };
  const int64_t usual = small_only ? 20001 : 70001;
  std::vector<CompressCase> cases = {
      {"mixed runs", mixed(usual), compress_options(0.01)},
      {"mixed runs with a fill value", mixed(usual), compress_options(0.3, 0, kMixedFill), {.exact = true}},
      {"mixed runs with a tiny bound",
       mixed(usual),
       compress_options(dtype == KL_F64 ? 3e-13 : 2e-5),
       {.misaligned = true}},
      {"mixed runs without loss", mixed(usual), compress_options(0)},
      {"a share of the range",
       smooth_field(random, dtype, 16384),
       compress_options(1e-3, KL_COMPRESS_OF_RANGE),
       {.exact = true}},
      {"a share of the RMS", activations(random, dtype, 9001), compress_options(0.02, KL_COMPRESS_OF_RMS, 0.0)},
  };
  if (small_only) return cases;
  for (const uint32_t flags : {KL_COMPRESS_OF_RANGE, KL_COMPRESS_OF_RMS}) {
    cases.push_back({"mixed runs with a relative bound",
                     mixed(usual),
                     compress_options(1e-4, flags, kMixedFill),
                     {.misaligned = true}});
  }
  for (const int64_t count : {0, 1, 31, 33, 1023, 1025, 8193}) {
    cases.push_back({"a short array",
                     smooth_field(random, dtype, count),
                     compress_options(1e-2, KL_COMPRESS_OF_RANGE),
                     {.exact = true}});
  }
  if (element_bytes(dtype) == 2) {
    HostArray patterns(dtype, {65536});
    for (size_t i = 0; i < patterns.bytes.size(); ++i) patterns.bytes[i] = static_cast<std::byte>(i / 2 >> 8 * (i % 2));
    for (const double bound : {1e-7, 0.3, 700.0, 3e37})
      cases.push_back({"every pattern", patterns, compress_options(bound)});
  }
  return cases;
}

void no_room_case(Suite& suite, const Session& session) {
  Random random(2);
  const HostArray values = mixed_field(random, KL_F32, 30000);
  const kl_compress_options options = compress_options(0.1);
  const auto needed = std::ssize(reference_stream(suite, values, options));
  for (const int64_t capacity : {int64_t{0}, int64_t{40}, int64_t{64}, needed / 2, needed - 1}) {
    const Placed placed(session, suite.place({}), values, capacity);
    const GuardedArray size(session, suite.place({}), KL_I64, {1});
    expect_report(session, KL_CAUSE_NO_ROOM, needed - 1, [&](const kl_call& call) {
      return queue<kl_compress, kl_compress_plan>(session, call, int64_t{1}, placed.x.tensor(), &placed.packed,
                                                  size.tensor(), &options);
    });
    expect(read_sizes(size)[0] == needed, "with {} bytes the size is {}; expected {}", capacity, read_sizes(size)[0],
           needed);
    std::ignore = placed.memory.read();
  }
}

// Arrays of every type, there and back.
void many_arrays_case(Suite& suite, const Session& session, bool in_graph) {
  const kl_compress_options options = compress_options(1e-3, KL_COMPRESS_OF_RANGE);
  const Place place = suite.place({});
  std::vector<Placed> arrays;
  std::vector<GuardedArray> outputs;
  std::vector<kl_tensor> x;
  std::vector<kl_tensor> packed;
  std::vector<kl_tensor> y;
  for (const int64_t count : {20000, 5, 0, 9000, 1024}) {
    const HostArray zeros(kCompressibleTypes[arrays.size() % 4], {count});
    const Placed& placed = arrays.emplace_back(session, place, zeros, worst_size(zeros.tensor()));
    x.push_back(*placed.x.tensor());
    packed.push_back(placed.packed);
    y.push_back(*outputs.emplace_back(session, place, zeros.dtype, zeros.shape).tensor());
  }
  const GuardedArray sizes(session, place, KL_I64, {std::ssize(x)});
  const kl_call call = session.call();
  std::function<void()> run = [&] {
    kl::check(queue<kl_compress, kl_compress_plan>(session, call, std::ssize(x), x, packed, sizes.tensor(), &options));
    kl::check(queue<kl_decompress, kl_decompress_plan>(session, call, std::ssize(x), packed, y, nullptr));
  };
  run();
  std::optional<CudaClient> cuda;
  if (in_graph) run = cuda.emplace(session.device_id()).capture(session.stream(), run);

  Random random(3);
  for (int round = 0; round < 2; ++round) {
    for (size_t i = 0; i < x.size(); ++i) arrays[i].x.write(activations(random, x[i].dtype, x[i].shape[0]));
    run();
    session.synchronize();
    for (size_t i = 0; i < x.size(); ++i) {
      const Bytes wanted = reference_stream(suite, arrays[i].x.read(), options);
      const Bytes got = arrays[i].memory.read();
      expect_same_bytes(formatted("stream {}", i),
                        std::span(got).first(std::clamp<int64_t>(read_sizes(sizes)[i], 0, std::ssize(got))), wanted);
      expect_same_bytes(formatted("output {}", i), outputs[i].read().bytes,
                        decompress_on_host(suite.reference(), wanted).bytes);
    }
  }
}

// Enough chunks that a GPU's blocks must wait for each other, and cannot all run at once.
void long_case(Suite& suite, const Session& session) {
  Random random(4);
  HostArray values(KL_BF16, {20'000'003});
  repeat_into(values.bytes, mixed_field(random, values.dtype, 100003).bytes);
  const kl_compress_options options = compress_options(0.05);
  const Bytes wanted = compress_on_host(suite.reference(), values.tensor(), options);
  const DeviceArray x(session, values);
  const DeviceArray packed(session, KL_U8, {std::ssize(wanted)});
  const DeviceArray size(session, KL_I64, {1});
  const kl_call call = session.call();
  kl::check(kl_compress(session.context(), 1, &x.tensor, &packed.tensor, &size.tensor, &options, &call));
  kl::check(decompress_into(session.context(), packed.tensor, x.tensor, {}, &call));
  session.synchronize();
  expect_same_bytes("the stream", packed.download(session, 0, std::ssize(wanted)).bytes, wanted);
  expect_same_bytes("the values", x.download(session, 0, values.count()).bytes,
                    decompress_on_host(suite.reference(), wanted).bytes);
}

}  // namespace

void compress_cases(Suite& suite, const Session& session) {
  for (const int32_t dtype : kCompressibleTypes) {
    for (const CompressCase& each : cases_of(dtype, suite.pass().small_only)) run_case(suite, session, each);
  }
  suite.run("streams that do not fit", [&] { no_room_case(suite, session); });
  suite.run("many arrays in one call", [&] { many_arrays_case(suite, session, false); });
  if (!session.is_gpu() || suite.pass().all_on_host || suite.pass().small_only) return;
  suite.run("compressing in a graph, replayed on new inputs", [&] { many_arrays_case(suite, session, true); });
  suite.run("thousands of chunks", [&] { long_case(suite, session); });
}

}  // namespace kernlet::check
