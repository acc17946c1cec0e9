#include <nlohmann/json.hpp>

#include "core/base/system.hpp"
#include "core/check/bench/timer.hpp"
#include "core/check/distortion.hpp"
#include "core/cli/fill_check.hpp"
#include "core/cli/streams.hpp"
#include "core/files/array_source.hpp"
#include "core/files/inputs.hpp"
#include "core/files/model_archive.hpp"

namespace kernlet::cli {
namespace {

// A quarter of the host's memory, since a buffer that grows needs twice its size, and no more than the memory limit.
int64_t most_to_hold(kl_context* context) {
  const int64_t quarter = system::physical_memory() / 4;
  const auto limit = static_cast<int64_t>(memory_of(context).limit);
  return limit != 0 ? std::min(limit, quarter) : quarter;
}

// `visit` gets at least one segment, even of an empty array.
void for_each_segment(files::ArraySource& source, Bytes& buffer,
                      const std::function<void(const kl_tensor&, std::span<const std::byte>)>& visit) {
  for (bool is_first = true;; is_first = false) {
    const std::span bytes = source.read(buffer);
    if (is_first || !bytes.empty())
      visit(host_tensor(bytes.data(), source.dtype(), {std::ssize(bytes) / element_bytes(source.dtype())}), bytes);
    if (bytes.size() < buffer.size()) return;
  }
}

// Each way decodes its stream again and holds it to the bound before it is written.
struct Compressed {
  check::Distortion distortion{{}};
  double seconds = 0;
  int64_t bytes = 0;
  int64_t stream_bytes = 0;
};

Compressed compress_in_segments(const Options& options, kl_context* context, files::ArraySource& source,
                                kl_compress_options request) {
  const bool is_relative = options.bound_flags != 0;
  if (is_relative) source.allow_restart("a relative bound on a pipe, unlike --abs,");
  files::SegmentWriter writer(options.output, options.force, source.dtype(), source.shape());

  const int64_t expected = source.shape() ? element_count(*source.shape()) : 0;
  const int64_t segment_length = source.shape() ? std::min(kSegmentLength, expected + 1) : kSegmentLength;
  Bytes values(segment_length * element_bytes(source.dtype()));
  Bytes decoded(values.size());
  Bytes room(worst_size(host_tensor(nullptr, source.dtype(), {segment_length})));
  const HostArray summary(KL_U64, {KL_SUMMARY_LENGTH});
  Compressed outcome;
  ProgressBar progress(expected * (is_relative ? 2 : 1));
  if (is_relative) {
    const kl_tensor sums = summary.tensor();
    std::optional<FillCheck> fill;
    if (options.fill) fill.emplace(*options.fill, source.dtype());
    for_each_segment(source, values, [&](const kl_tensor& x, std::span<const std::byte> segment) {
      if (fill) fill->add(segment);
      outcome.seconds += check::host_seconds([&] { kl::check(kl_summarize(context, &x, &sums, &request, nullptr)); });
      progress.advance(x.shape[0]);
    });
    if (fill) fill->finish(options.input);
    source.restart();
    request.summary = sums;
  }
  for_each_segment(source, values, [&](kl_tensor x, std::span<const std::byte> original) {
    std::span<std::byte> segment;
    outcome.seconds += check::host_seconds([&] { segment = compress_into(context, x, request, room); });
    x.data = decoded.data();
    kl::check(decompress_into(context, byte_tensor(segment), x));
    if (outcome.bytes == 0) outcome.distortion = check::Distortion(describe_compressed(segment));
    outcome.distortion.add(original, std::span(decoded).first(original.size()));
    writer.append(segment);
    outcome.bytes += std::ssize(original);
    progress.advance(x.shape[0]);
  });
  outcome.stream_bytes = writer.commit();
  return outcome;
}

// Bricks depend on the whole array's shape, so one call takes all of it. Only the used part of the room takes memory.
Compressed compress_at_once(const Options& options, kl_context* context, files::ArraySource& source,
                            const kl_compress_options& request) {
  files::Sink sink(options.output, options.force);
  const std::span values = source.whole("--level high on a pipe");
  const kl_tensor x = host_tensor(values.data(), source.dtype(), source.shape().value_or(Shape{}));
  if (options.bound_flags != 0 && options.fill) {
    FillCheck fill(*options.fill, source.dtype());
    fill.add(values);
    fill.finish(options.input);
  }
  const int64_t capacity = std::min(worst_size(x), system::physical_memory() / 2);
  const auto room = std::make_unique_for_overwrite<std::byte[]>(capacity);
  Compressed outcome{.bytes = std::ssize(values)};
  constexpr int64_t kParts = 1000;  // Of the bar, for compressing and for checking.
  ProgressBar progress(2 * kParts);
  int64_t shown = 0;
  std::function<void(int64_t)> show = [&](int64_t parts) { progress.advance(parts - std::exchange(shown, parts)); };
  auto call = sized<kl_call>();
  call.user = &show;
  call.progress = [](void* user, int64_t done, int64_t total) {
    (*static_cast<decltype(show)*>(user))(done* kParts / total);
    return 0;
  };
  std::span<std::byte> stream;
  outcome.seconds = check::host_seconds(
      [&] { stream = compress_into(context, x, request, {room.get(), static_cast<size_t>(capacity)}, &call); });
  outcome.distortion = check::Distortion(describe_compressed(stream));
  int64_t checked = 0;
  decode_in_slabs(context, stream, compressed::Selection::range(0, element_count(x)),
                  [&](std::span<const std::byte> slab) {
                    outcome.distortion.add(values.subspan(checked, slab.size()), slab);
                    checked += std::ssize(slab);
                    show(kParts + checked * kParts / outcome.bytes);
                  });
  sink.append(stream);
  sink.commit();
  outcome.stream_bytes = std::ssize(stream);
  return outcome;
}

}  // namespace

int compress(const Options& options) {
  if (options.bound.value_or(0) == 0 && options.dtype == 0 && !options.shape && files::is_model(options.input))
    return compress_model(options);
  const kl::Context context = create_context(options.context);
  files::ArraySource source(options.input, options.dtype, options.shape, most_to_hold(context.get()));
  files::allow_in_place(options.input, options.output);
  const bool is_high = options.level == "high";
  const kl_compress_options request =
      compress_options(options.bound.value_or(0), options.bound_flags | (is_high ? KL_COMPRESS_HIGH : 0), options.fill);
  const bool has_bricks = is_high && (request.bound != 0 || element_bytes(source.dtype()) > 2);
  const auto [distortion, seconds, bytes, stream_bytes] =
      (has_bricks ? compress_at_once(options, context.get(), source, request)
                  : compress_in_segments(options, context.get(), source, request));

  const Json description = Json::parse(describe(context.get(), "context"));
  const Shape shape = source.shape().value_or(Shape{bytes / element_bytes(source.dtype())});
  const double ratio = static_cast<double>(bytes) / static_cast<double>(stream_bytes);
  const double bound = distortion.bound();
  const double largest_error = distortion.largest_error();
  const std::optional<double> psnr = distortion.psnr();
  print_result(options,
               {{"output", options.output},
                {"dtype", dtype_name(source.dtype())},
                {"shape", shape},
                {"bytes_before", bytes},
                {"bytes_after", stream_bytes},
                {"ratio", ratio},
                {"bound", bound},
                {"max_error", largest_error},
                {"psnr", psnr ? Json(*psnr) : Json()},
                {"gb_per_s", rate_json(bytes, seconds)},
                {"device", description["device"]},
                {"backend", description["backend"]}},
               formatted("Compressed {} {} from {} to {}: ratio {:.2f}, at {} on {}.\nThe bound is {:.6g}, and the "
                         "largest error {:.6g}{}.",
                         dtype_name(source.dtype()), shape_text(shape), size_text(bytes), size_text(stream_bytes),
                         ratio, rate_text(bytes, seconds), device_text(description), bound, largest_error,
                         psnr ? formatted("; PSNR {:.1f} dB", *psnr) : ""));
  return 0;
}

}  // namespace kernlet::cli
