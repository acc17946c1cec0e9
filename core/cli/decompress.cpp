#include <nlohmann/json.hpp>

#include "core/check/bench/timer.hpp"
#include "core/cli/arrays.hpp"
#include "core/cli/streams.hpp"
#include "core/files/cuszp.hpp"
#include "core/files/inputs.hpp"
#include "core/files/model_archive.hpp"
#include "core/files/npy.hpp"

namespace kernlet::cli {
namespace {

// The values that are asked for, on their way to an npy or raw output.
class Output {
 public:
  Output(const Options& options, const files::Source& source, int32_t dtype, const Shape& shape)
      : options_(options),
        dtype_(dtype),
        written_dtype_(dtype),
        shape_(shape),
        end_(element_count(shape)),
        sink_(options.output, options.force) {
    if (options.range) {
      first_ = options.range->first;
      const int64_t count = std::exchange(end_, options.range->second.value_or(end_));
      if (first_ > end_ || end_ > count)
        source.refuse("it holds {} values, so --range must lie within 0:{}", count, count);
      shape_ = Shape{end_ - first_};
    }
    wanted_ = compressed::Selection::range(first_, end_ - first_);
    if (!options.box.empty()) select_box(source);
    if (is_fp8(dtype) && (options.npy || files::has_suffix(options.output, ".npy")))
      source.refuse("it holds FP8, which npy lacks; write raw values");
    if (!options.npy && !files::has_suffix(options.output, ".npy")) return;
    if (dtype == KL_BF16) {
      written_dtype_ = KL_F32;
      tell("note: npy has no bf16, so the values are written as f32, which holds them exactly");
    }
    const std::string header = files::npy_header(files::type_of(written_dtype_), shape_);
    sink_.append(std::as_bytes(std::span(header)));
  }

  [[nodiscard]] int64_t first() const { return first_; }
  [[nodiscard]] int64_t end() const { return end_; }
  [[nodiscard]] const compressed::Selection& wanted() const { return wanted_; }

  // Takes what it wants of the values from `index` on.
  void offer(int64_t index, std::span<const std::byte> values) {
    const int64_t size = element_bytes(dtype_);
    const int64_t begin = std::clamp(first_ - index, int64_t{0}, std::ssize(values) / size);
    const int64_t count = std::clamp(end_ - index, begin, std::ssize(values) / size) - begin;
    values = values.subspan(begin * size, count * size);
    if (written_dtype_ == dtype_) {
      sink_.append(values);
    } else {
      sink_.append(converted(host_tensor(values.data(), dtype_, {count}), written_dtype_).bytes);
    }
  }

  void commit(double bound, double seconds, const Json& context) {
    sink_.commit();
    const int64_t bytes = (end_ - first_) * element_bytes(dtype_);
    print_result(
        options_,
        {{"output", options_.output},
         {"dtype", dtype_name(written_dtype_)},
         {"shape", shape_},
         {"bound", bound},
         {"gb_per_s", rate_json(bytes, seconds)},
         {"device", context["device"]},
         {"backend", context["backend"]}},
        formatted("Decompressed {} {}, {}, at {} on {}. The bound is {:.6g}.", dtype_name(dtype_), shape_text(shape_),
                  size_text(bytes), rate_text(bytes, seconds), device_text(context), bound));
  }

 private:
  // The values are then counted in the box. Axes that it leaves out are whole.
  void select_box(const files::Source& source) {
    wanted_.rank = std::ssize(shape_);
    bool is_inside = options_.box.size() <= shape_.size();
    for (size_t axis = 0; axis < shape_.size(); ++axis) {
      const int64_t stop = axis < options_.box.size() ? options_.box[axis].second.value_or(shape_[axis]) : shape_[axis];
      wanted_.shape[axis] = shape_[axis];
      wanted_.starts[axis] = axis < options_.box.size() ? options_.box[axis].first : 0;
      wanted_.lengths[axis] = stop - wanted_.starts[axis];
      is_inside &= stop <= shape_[axis] && wanted_.lengths[axis] >= 0;
    }
    if (!is_inside) source.refuse("its shape is {}, and --box must lie within that", shape_text(shape_));
    shape_.assign(wanted_.lengths, wanted_.lengths + wanted_.rank);
    wanted_.count = end_ = element_count(shape_);
  }

  const Options& options_;
  int32_t dtype_;
  int32_t written_dtype_;
  Shape shape_;
  int64_t first_ = 0;
  int64_t end_;
  compressed::Selection wanted_{};
  files::Sink sink_;
};

void from_cuszp(const Options& options, files::Source& source, const Shape& shape, double bound) {
  using files::CuszpMode;
  const CuszpMode mode = options.mode == "fixed"   ? CuszpMode::kFixed
                         : options.mode == "plain" ? CuszpMode::kPlain
                                                   : CuszpMode::kOutlier;
  if (files::is_compressed(source)) source.refuse("it is one of kernlet's own streams; leave out --from");
  Output output(options, source, options.dtype, shape);
  int64_t index = 0;
  const double seconds = check::host_seconds([&] {
    files::read_cuszp(source, {mode, options.dtype, element_count(shape), bound},
                      [&](std::span<const std::byte> values) {
                        output.offer(index, values);
                        index += std::ssize(values) / element_bytes(options.dtype);
                      });
  });
  output.commit(bound, seconds, {{"device", "cpu"}, {"backend", "cpu"}});
}

// For bricks and boxes, whose bytes are not needed in order. A file is mapped, and a pipe is read to its end.
double from_whole_stream(const Options& options, kl_context* context, const files::Source& source,
                         files::SegmentReader& reader, Output& output) {
  std::optional<files::MappedFile> file;
  if (source.remaining() && options.input != "-") file.emplace(options.input);
  const Bytes held = file ? Bytes() : reader.read_whole();
  ProgressBar progress(output.wanted().count);
  int64_t index = output.first();
  try {
    return decode_in_slabs(context, file ? file->bytes() : std::span(held), output.wanted(),
                           [&](std::span<const std::byte> values) {
                             const int64_t count = std::ssize(values) / element_bytes(reader.info().view.dtype);
                             output.offer(std::exchange(index, index + count), values);
                             progress.advance(count);
                           });
  } catch (const Error& error) {
    if (error.status() != KL_BAD_DATA) throw;
    source.refuse("it is damaged where it holds some of the elements from {} on", output.wanted().index_of(index));
  }
}

}  // namespace

int decompress(const Options& options) {
  if (!options.range && options.box.empty()) files::allow_in_place(options.input, options.output);
  files::Source source(options.input);
  if (!options.shape && files::is_model_archive(source)) return decompress_model(options, source, false);
  for (const char* suffix : {".safetensors", ".gguf", ".npz"}) {
    if (!options.npy && files::has_suffix(options.output, suffix))
      fail(KL_INVALID, "{}: decompress writes npy or raw values, and no {} file", options.output, suffix);
  }
  if (options.shape && options.bound) {
    from_cuszp(options, source, *options.shape, *options.bound);
    return 0;
  }
  files::SegmentReader reader(source);
  const kl_tensor& view = reader.info().view;
  const kl::Context context = create_context(options.context);
  Output output(options, source, view.dtype, extents_of(view));
  double seconds = 0;
  if (reader.header().has_bricks() || !options.box.empty()) {
    seconds = from_whole_stream(options, context.get(), source, reader, output);
  } else {
    ProgressBar progress(output.end() - output.first());
    Bytes values;
    reader.read(output.first(), output.end(), kSegmentLength, [&](int64_t index, std::span<const std::byte> segment) {
      const int64_t first = std::max(index, output.first());
      const int64_t count = std::min(index + describe_compressed(segment).view.shape[0], output.end()) - first;
      values.resize(count * element_bytes(view.dtype));
      kl_status status = KL_OK;
      seconds += check::host_seconds([&] {
        status = decompress_into(context.get(), byte_tensor(segment), host_tensor(values.data(), view.dtype, {count}),
                                 first - index);
      });
      if (status == KL_BAD_DATA)
        source.refuse("it is damaged where it holds some of elements {} to {}", first, first + count - 1);
      kl::check(status);
      output.offer(first, values);
      progress.advance(count);
    });
  }
  output.commit(reader.info().bound, seconds, Json::parse(describe(context.get(), "context")));
  return 0;
}

}  // namespace kernlet::cli
