#include "core/cli/streams.hpp"

#include <nlohmann/json.hpp>
#include "core/base/system.hpp"
#include "core/check/bench/timer.hpp"
#include "core/files/model_archive.hpp"

namespace kernlet::cli {

void print_result(const Options& options, const Json& result, const std::string& text) {
  std::FILE* const to = files::Sink::is_standard_output(options.output) ? stderr : stdout;
  if (options.json) {
    print_json(result, to);
  } else {
    for (const std::string& line : split(text, '\n')) print_line(line, to);
  }
}

std::string rate_text(int64_t bytes, double seconds) {
  return formatted("{:.2f} GB/s", seconds > 0 ? static_cast<double>(bytes) / seconds * 1e-9 : 0);
}

Json rate_json(int64_t bytes, double seconds) {
  return seconds > 0 ? Json(static_cast<double>(bytes) / seconds * 1e-9) : Json();
}

double decode_in_slabs(kl_context* context, std::span<const std::byte> stream, const compressed::Selection& wanted,
                       const std::function<void(std::span<const std::byte>)>& visit) {
  constexpr int64_t kMostValues = 16 * kSegmentLength;
  const auto header = compressed::read_at<compressed::Header>(stream, 0);
  const compressed::BrickGrid grid = header.grid();
  const int64_t slab = std::max<int64_t>(grid.sides[0] * grid.pitches().plane, 1);
  // A box is cut along the first of its axes whose steps are small enough.
  int axis = 0;
  int64_t inner = wanted.count;
  while (axis < wanted.rank && inner > 0 && (inner /= wanted.lengths[axis]) > kMostValues) ++axis;
  const int64_t step = std::min(round_up(kSegmentLength, slab), kMostValues);
  double seconds = 0;
  Bytes values;
  for (int64_t done = 0, count = 0; done < wanted.count; done += count) {
    auto options = sized<kl_decompress_options>();
    const int64_t first = wanted.index_of(wanted.first + done);
    Shape shape{std::min<int64_t>(step - first % step, wanted.count - done)};
    kl_box box{};
    if (wanted.is_box()) {
      shape.assign(wanted.lengths, wanted.lengths + wanted.rank);
      std::fill_n(shape.begin(), axis, 1);
      shape[axis] = std::min<int64_t>(kMostValues / inner, shape[axis] - done / inner % shape[axis]);
      std::ranges::copy(wanted.shape, box.shape);
      int64_t left = first;
      for (size_t i = shape.size(); i-- > 0; left /= box.shape[i]) box.starts[i] = left % box.shape[i];
      options.boxes = &box;
    } else {
      options.starts = &first;
    }
    count = element_count(shape);
    values.resize(count * element_bytes(header.dtype()));
    const kl_tensor packed = byte_tensor(stream);
    const kl_tensor y = host_tensor(values.data(), header.dtype(), shape);
    seconds += check::host_seconds([&] { kl::check(kl_decompress(context, 1, &packed, &y, &options, nullptr)); });
    visit(values);
  }
  return seconds;
}

bool inspect_stream(const Options& options) {
  // Nothing but a stream can be read from a pipe. One with a name may have no writer, so it is not opened.
  const bool is_piped = options.input == "-" || options.input.starts_with("/dev/fd/") || options.input == "/dev/stdin";
  if (!is_piped && system::status_of(options.input).kind != system::FileKind::kRegular) return false;
  files::Source source(options.input);
  if (files::is_model_archive(source)) return decompress_model(options, source, true) == 0;
  if (options.input != "-" && !files::is_compressed(source)) return false;
  files::SegmentReader reader(source);
  reader.read(0, 0, kSegmentLength, {});

  const kl_compressed_info& info = reader.info();
  const int64_t decoded_bytes = element_count(info.view) * element_bytes(info.view.dtype);
  const double ratio = static_cast<double>(decoded_bytes) / static_cast<double>(info.stream_bytes);
  const bool has_fill = (info.flags & KL_COMPRESS_FILL) != 0;
  print_result(options,
               {{"path", options.input},
                {"kind", "compressed"},
                {"bytes", info.stream_bytes},
                {"version", info.version},
                {"dtype", dtype_name(info.view.dtype)},
                {"shape", extents_of(info.view)},
                {"decoded_bytes", decoded_bytes},
                {"ratio", ratio},
                {"bound", info.bound},
                {"fill", has_fill ? Json(info.fill) : Json()}},
               formatted("{}: a compressed stream of version {}, {}\n{} {}, {} decoded, ratio {:.2f}\n{}{}",
                         printable(source.name()), info.version, size_text(info.stream_bytes),
                         dtype_name(info.view.dtype), shape_text(shape_of(info.view)), size_text(decoded_bytes), ratio,
                         info.bound == 0 ? "lossless" : formatted("error at most {}", info.bound),
                         has_fill ? formatted(", fill value {}", info.fill) : ""));
  return true;
}

}  // namespace kernlet::cli
