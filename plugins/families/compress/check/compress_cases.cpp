// Compressing and decompressing give the reference's bytes, and those keep the promise.
#include <cmath>

#include "core/check/cuda_client.hpp"
#include "core/check/fields.hpp"
#include "core/formats/compressed/arithmetic.hpp"
#include "plugins/families/compress/check/cases.hpp"

namespace kernlet::check {
namespace {

struct CompressCase {
  std::string name;
  HostArray values;
  kl_compress_options options;
  Place place = {};
  uint64_t version = 1;  // 0 if the high level may write either.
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
  const bool is_high = (options.flags & KL_COMPRESS_HIGH) != 0;
  const bool has_exponents =
      is_fp8(values.dtype) || (is_high && options.bound == 0 && element_bytes(values.dtype) == 2);
  call.kernel =
      has_exponents ? "compress_exponents_reference" : (is_high ? "compress_bricks_reference" : "compress_reference");
  return compress_on_host(suite.reference(), values.tensor(), options, &call);
}

void check_box(const Session& session, Place place, const std::string& kernel, const kl_tensor& packed,
               const HostArray& whole, Random& random) {
  kl_box box{};
  Shape lengths;
  for (size_t axis = 0; axis < whole.shape.size(); ++axis) {
    box.shape[axis] = whole.shape[axis];
    box.starts[axis] = random.below(std::max<int64_t>(whole.shape[axis], 1));
    lengths.push_back(whole.shape[axis] == 0 ? 0 : 1 + random.below(whole.shape[axis] - box.starts[axis]));
  }
  HostArray wanted(whole.dtype, lengths);
  const int64_t size = element_bytes(whole.dtype);
  for (int64_t i = 0; i < wanted.count(); ++i) {
    int64_t index = 0;
    for (int64_t axis = std::ssize(lengths) - 1, left = i, stride = 1; axis >= 0;
         left /= lengths[axis], stride *= whole.shape[axis--])
      index += (box.starts[axis] + left % lengths[axis]) * stride;
    std::copy_n(&whole.bytes[index * size], size, &wanted.bytes[i * size]);
  }
  const GuardedArray y(session, place, whole.dtype, lengths);
  auto options = sized<kl_decompress_options>();
  options.boxes = &box;
  const kl_call call = session.call(kernel);
  kl::check(queue<kl_decompress, kl_decompress_plan>(session, call, int64_t{1}, &packed, y.tensor(), &options));
  session.synchronize();
  expect_same_bytes(formatted("a box of {}", shape_text(lengths)), y.read().bytes, wanted.bytes);
}

void run_case(Suite& suite, const Session& session, const CompressCase& each) {
  const Place place = suite.place(each.place);
  const std::string name =
      formatted("{} of {}, {} values", each.name, dtype_name(each.values.dtype), each.values.count());
  const Bytes wanted = reference_stream(suite, each.values, each.options);
  const HostArray decoded = decompress_on_host(suite.reference(), wanted);
  const bool is_high = (each.options.flags & KL_COMPRESS_HIGH) != 0;
  suite.run("the promise for " + name, [&] {
    const kl_compressed_info info = describe_compressed(wanted);
    expect(each.version == 0 || info.version == each.version, "the stream has version {}", info.version);
    if (is_fp8(decoded.dtype)) return expect_same_bytes("the values", decoded.bytes, each.values.bytes);
    Distortion(info).add(each.values.bytes, decoded.bytes);
  });

  // The stream's memory has not a byte to spare.
  suite.run_on_each(is_high ? kernels_for(session, {}, {"compress_bricks", "compress_exponents"})
                            : kernels_for(session, {}, {"summarize", "find_bound", "compress", "finish_stream"}),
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

  suite.run_on_each(kernels_for(session, {}, {"decompress_box"}), "a box of " + name, [&](const std::string& kernel) {
    const Placed placed(session, place, each.values, std::ssize(wanted));
    placed.memory.write(wanted);
    Random random(decoded.count());
    check_box(session, place, kernel, placed.packed, decoded, random);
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
  for (const double scale : dtype == KL_F16 ? std::array{1e-6, 1e3} : std::array{1e-38, 3e36}) {
    HostArray values = activations(random, dtype, 3000);
    for (int64_t i = 0; i < values.count(); ++i) set_value(values, i, scale * values.at(i));
    cases.push_back({"the RMS near an end of the range", values, compress_options(0.5, KL_COMPRESS_OF_RMS)});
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

std::vector<CompressCase> high_cases_of(int32_t dtype, bool small_only) {
  Random random(dtype);
  const auto high = [](double bound, uint32_t flags = 0, std::optional<double> fill = {}) {
    return compress_options(bound, flags | KL_COMPRESS_HIGH, fill);
  };
  const bool is_narrow = element_bytes(dtype) <= 2;
  std::vector<CompressCase> cases;
  if (is_narrow) {
    cases.push_back({"weights", weights(random, dtype, small_only ? 20001 : 70001), high(0), {.exact = true}, 2});
    cases.push_back(
        {"weights in a matrix", reshaped(weights(random, dtype, 9000), {90, 100}), high(0), {.misaligned = true}, 2});
    if (is_fp8(dtype)) return cases;
  }
  const auto solid = [&](const Shape& shape, bool has_holes) { return solid_field(random, dtype, shape, has_holes); };
  cases.push_back({"a solid with holes", solid({9, 37, 70}, true), high(0.02, 0, kMixedFill), {.exact = true}, 2});
  cases.push_back({"wide rows", solid({35, 1100}, false), high(1e-3, KL_COMPRESS_OF_RANGE), {.misaligned = true}, 2});
  cases.push_back({"mixed runs at the high level", mixed_field(random, dtype, 40001), high(0.01), {}, 0});
  // Long runs of numbers, which a gap or a wide residual ends in the middle of a block.
  for (const Shape& shape : small_only ? std::vector<Shape>{{20, 32, 32}}
                                       : std::vector<Shape>{{32, 32, 64}, {40, 21, 27}, {30, 17, 20}, {64, 900}}) {
    HostArray values = solid(shape, false);
    for (int64_t i = 0; i < values.count(); i += 1 + random.below(9000))
      set_value(values, i, std::array{kMixedFill, std::nan(""), 900.0}[random.below(3)]);
    cases.push_back({"rare spikes in " + shape_text(shape),
                     values,
                     high(shape[0] % 20 == 0 ? 1e-4 : 2e-3, 0, kMixedFill),
                     {},
                     is_narrow ? 0U : 2U});
  }
  if (small_only) return cases;
  for (const Shape& shape :
       std::vector<Shape>{{40, 33, 35}, {3, 1, 50, 1, 90}, {2000, 17}, {150, 120, 3}, {4, 9001}, {8, 16, 16}, {700}})
    cases.push_back({"a field of " + shape_text(shape),
                     solid(shape, shape.size() == 3),
                     high(5e-3),
                     {},
                     is_narrow || shape.size() == 1 ? 0U : 2U});
  for (const double bound : {0.0, dtype == KL_F64 ? 1e-10 : 1e-7, dtype == KL_F64 ? 1e-15 : 1e-5})
    cases.push_back({"a solid with a tiny bound", solid({10, 40, 40}, true), high(bound), {}, 0});
  // Some bricks are constant, one is all missing, and one holds random bits.
  constexpr int64_t kBrick = 32768;
  HostArray parts = solid({160, 1024}, false);
  for (int64_t i = 0; i < 3 * kBrick; ++i) set_value(parts, i, i < kBrick ? 1.5 : kMixedFill);
  for (int64_t i = 2 * kBrick * element_bytes(dtype); i < 3 * kBrick * element_bytes(dtype); ++i)
    parts.bytes[i] = static_cast<std::byte>(random.next());
  cases.push_back({"bricks of every kind", parts, high(dtype == KL_F16 ? 0.05 : 1e-30, 0, kMixedFill), {}, 0});
  cases.push_back({"bricks of every kind", parts, high(0.05, 0, kMixedFill), {}, 0});
  for (const int64_t count : {0, 1, 33})
    cases.push_back(
        {"a short array at the high level", smooth_field(random, dtype, count), high(0.01), {.exact = true}, 0});
  return cases;
}

void no_room_case(Suite& suite, const Session& session, uint32_t flags) {
  Random random(2);
  const HostArray values =
      flags == 0 ? mixed_field(random, KL_F32, 30000) : solid_field(random, KL_F32, {70, 1000}, true);
  const kl_compress_options options = compress_options(0.1, flags);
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
void many_arrays_case(Suite& suite, const Session& session, const kl_compress_options& options,
                      const std::string& kernel, bool in_graph) {
  const Place place = suite.place({});
  std::vector<Placed> arrays;
  std::vector<GuardedArray> outputs;
  std::vector<kl_tensor> x;
  std::vector<kl_tensor> packed;
  std::vector<kl_tensor> y;
  std::vector<int64_t> counts = {20000, 5, 0, 9000, 1024, 40000, 17000, 33000};
  // More of one type than a launch has parameters for.
  if (session.is_gpu() && !place.on_host && !suite.pass().small_only) counts.resize(130, 300);
  for (const int64_t count : counts) {
    const HostArray zeros(kCompressibleTypes[arrays.size() < 8 ? arrays.size() % 4 : 3], {count});
    const Placed& placed = arrays.emplace_back(session, place, zeros, worst_size(zeros.tensor()));
    x.push_back(*placed.x.tensor());
    packed.push_back(placed.packed);
    y.push_back(*outputs.emplace_back(session, place, zeros.dtype, zeros.shape).tensor());
  }
  const GuardedArray sizes(session, place, KL_I64, {std::ssize(x)});
  const bool is_for_decoder = kernel.starts_with("open");
  const kl_call call = is_for_decoder ? session.call() : session.call(kernel);
  const kl_call decoding = is_for_decoder ? session.call(kernel) : session.call();
  std::function<void()> run = [&] {
    kl::check(queue<kl_compress, kl_compress_plan>(session, call, std::ssize(x), x, packed, sizes.tensor(), &options));
    kl::check(queue<kl_decompress, kl_decompress_plan>(session, decoding, std::ssize(x), packed, y, nullptr));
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
void long_case(Suite& suite, const Session& session, const Shape& shape, uint32_t flags) {
  Random random(4);
  HostArray values(KL_BF16, shape);
  repeat_into(values.bytes, (flags == 0 ? mixed_field(random, values.dtype, 100003)
                                        : solid_field(random, values.dtype, {59, shape.back()}, true))
                                .bytes);
  const kl_compress_options options = compress_options(0.05, flags);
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
  for (const int32_t dtype : {KL_F32, KL_F64, KL_F16, KL_BF16, KL_F8_E4M3, KL_F8_E5M2}) {
    for (const CompressCase& each : high_cases_of(dtype, suite.pass().small_only)) run_case(suite, session, each);
  }
  for (const uint32_t flags : {0, +KL_COMPRESS_HIGH})
    suite.run("streams that do not fit", [&] { no_room_case(suite, session, flags); });
  const kl_compress_options of_range = compress_options(1e-3, KL_COMPRESS_OF_RANGE);
  const kl_compress_options high = compress_options(0.05, KL_COMPRESS_HIGH);
  for (const kl_compress_options& options :
       {of_range, high, compress_options(0.01), compress_options(0, KL_COMPRESS_HIGH)}) {
    suite.run_on_each(kernels_for(session, {}, {"compress_many", "decompress_many"}), "many arrays in one call",
                      [&](const std::string& kernel) { many_arrays_case(suite, session, options, kernel, false); });
  }
  if (!session.is_gpu() || suite.pass().all_on_host || suite.pass().small_only) return;
  for (const kl_compress_options& options : {of_range, high}) {
    suite.run("compressing in a graph, replayed on new inputs",
              [&] { many_arrays_case(suite, session, options, "", true); });
  }
  suite.run("thousands of chunks", [&] { long_case(suite, session, {20'000'003}, 0); });
  suite.run("thousands of bricks", [&] { long_case(suite, session, {8, 1600, 1700}, KL_COMPRESS_HIGH); });
}

}  // namespace kernlet::check
