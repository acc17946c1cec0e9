#include <nlohmann/json.hpp>

#include "core/base/system.hpp"
#include "core/check/bench/timer.hpp"
#include "core/check/distortion.hpp"
#include "core/cli/fill_check.hpp"
#include "core/cli/streams.hpp"
#include "core/files/array_source.hpp"
#include "core/files/inputs.hpp"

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

}  // namespace

int compress(const Options& options) {
  const kl::Context context = create_context(options.context);
  files::ArraySource source(options.input, options.dtype, options.shape, most_to_hold(context.get()));
  const bool is_relative = options.bound_flags != 0;
  if (is_relative) source.allow_restart("a relative bound on a pipe, unlike --abs,");
  files::allow_in_place(options.input, options.output);
  files::SegmentWriter writer(options.output, options.force, source.dtype(), source.shape());

  const int64_t size = element_bytes(source.dtype());
  const int64_t expected = source.shape() ? element_count(*source.shape()) : 0;
  const int64_t segment_length = source.shape() ? std::min(kSegmentLength, expected + 1) : kSegmentLength;
  Bytes values(segment_length * size);
  Bytes decoded(values.size());
  Bytes room(worst_size(host_tensor(nullptr, source.dtype(), {segment_length})));
  kl_compress_options request = compress_options(options.bound.value_or(0), options.bound_flags, options.fill);
  const HostArray summary(KL_U64, {KL_SUMMARY_LENGTH});
  check::Distortion distortion({});
  double seconds = 0;
  int64_t bytes = 0;
  {
    ProgressBar progress(expected * (is_relative ? 2 : 1));
    if (is_relative) {
      const kl_tensor sums = summary.tensor();
      std::optional<FillCheck> fill;
      if (options.fill) fill.emplace(*options.fill, source.dtype());
      for_each_segment(source, values, [&](const kl_tensor& x, std::span<const std::byte> segment) {
        if (fill) fill->add(segment);
        seconds += check::host_seconds([&] { kl::check(kl_summarize(context.get(), &x, &sums, &request, nullptr)); });
        progress.advance(x.shape[0]);
      });
      if (fill) fill->finish(options.input);
      source.restart();
      request.summary = sums;
    }
    // Each segment is decoded again and held to the bound before it is written.
    for_each_segment(source, values, [&](kl_tensor x, std::span<const std::byte> original) {
      std::span<std::byte> segment;
      seconds += check::host_seconds([&] { segment = compress_into(context.get(), x, request, room); });
      x.data = decoded.data();
      kl::check(decompress_into(context.get(), byte_tensor(segment), x));
      if (bytes == 0) distortion = check::Distortion(describe_compressed(segment));
      distortion.add(original, std::span(decoded).first(original.size()));
      writer.append(segment);
      bytes += std::ssize(original);
      progress.advance(x.shape[0]);
    });
  }
  const int64_t stream_bytes = writer.commit();

  const Json description = Json::parse(describe(context.get(), "context"));
  const Shape shape = source.shape().value_or(Shape{bytes / size});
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
