#include "core/cli/benchmarks.hpp"

#include "core/base/system.hpp"
#include "core/check/bench.hpp"
#include "core/check/encodings.hpp"
#include "core/check/fields.hpp"
#include "core/cli/bench_sparse.hpp"
#include "core/cli/msm.hpp"
#include "core/files/array_source.hpp"

namespace kernlet::cli {
namespace {

std::string shape_name(const Shape& shape) { return formatted("{}x{}", shape[0], shape[1]); }

using Fields = std::vector<std::pair<std::string, HostArray>>;

HostArray read_field(const std::string& path) {
  const auto* named = std::ranges::find_if(
      check::kCompressibleTypes, [&](int32_t dtype) { return files::has_suffix(path, "." + dtype_name(dtype)); });
  files::ArraySource source(path, named != std::end(check::kCompressibleTypes) ? *named : 0, {}, INT64_MAX);
  source.allow_restart("a benchmark");
  HostArray values(source.dtype(), {element_count(source.shape().value_or(Shape{0}))});
  if (source.read(values.bytes).empty()) files::refuse_path(path, "it holds no values");
  return values;
}

Fields fields_of(const Options& options) {
  constexpr int64_t kPeriod = 1'000'003;
  Fields fields;
  for (const std::string& path : options.fields)
    fields.emplace_back(path.substr(system::folder_length(path)), read_field(path));
  if (!fields.empty()) return fields;
  check::Random random(1);
  for (const int32_t dtype : check::kCompressibleTypes) {
    if (options.dtype != 0 && options.dtype != dtype) continue;
    fields.emplace_back("smooth", check::smooth_field(random, dtype, kPeriod));
    fields.emplace_back("activations", check::activations(random, dtype, kPeriod));
  }
  return fields;
}

std::vector<Shape> shapes_or(const Options& options, const std::vector<Shape>& defaults) {
  return options.shapes.empty() ? defaults : options.shapes;
}

std::string gb_text(double rate) { return formatted("{:.{}f}", rate * 1e-9, rate < 1e11 ? 1 : 0); }

}  // namespace

Benchmarks::Benchmarks(const Options& options, std::optional<double> first_result,
                       std::function<void(const std::string&)> write)
    : write_(std::move(write)),
      dtype_(options.dtype != 0 ? options.dtype : KL_BF16),
      session_(create_context(options.context)),
      copy_rate_(check::bench_copy(session_)) {
  const Json context = session_.description();
  json_ = {{"device", context["device"]},
           {"name", context["name"]},
           {"backend", context["backend"]},
           {"dtype", dtype_name(dtype_)},
           {"notes", Json::array()},
           {"copy_gb_per_s", copy_rate_ * 1e-9},
           {"first_result_ms", first_result ? Json(*first_result * 1e3) : Json()}};
  write_(
      formatted("On {}, where a copy moves {:.0f} GB/s, read plus written.", device_text(context), copy_rate_ * 1e-9));
  if (first_result) {
    write_(formatted("From a ready driver context to the first result: {:.1f} ms.", *first_result * 1e3));
  }
}

void Benchmarks::add_matmul(const Options& options) {
  const std::vector<Shape> on_gpu = {{4096, 4096}, {14336, 4096}, {4096, 14336}, {28672, 8192}};
  Encoding encoding = options.encoding;
  if (encoding.format.empty()) encoding.format = "nf4";
  Table table = {
      {"NxK", "M", "chained us", "alone us", "GB/s", "of copy", "error", options.every_kernel ? "kernel" : ""}};
  const std::vector<Shape> shapes = shapes_or(options, session_.is_gpu() ? on_gpu : std::vector<Shape>{on_gpu[0]});
  {
    ProgressBar progress(shapes.size());
    for (const Shape& shape : shapes) {
      const check::MatmulProblem problem{
          shape[0], shape[1], options.tokens.empty() ? std::vector<int64_t>{1, 16} : options.tokens,
          dtype_,   encoding, options.every_kernel};
      const std::vector<check::MatmulTiming> timings = check::bench_matmul(session_, problem);
      if (timings.empty()) {
        note(formatted("Left out matmul at {}, which does not fit the memory.", shape_name(shape)));
      } else if (!timings[0].rotated_in_full) {
        note(formatted("Too few copies of {} fit the memory, so a cache may have served its matmul.",
                       shape_name(shape)));
      }
      for (const check::MatmulTiming& each : timings) {
        const double rate = static_cast<double>(each.weight_bytes) / each.chained_seconds;
        json_["matmul"].push_back({{"n", shape[0]},
                                   {"k", shape[1]},
                                   {"m", each.tokens},
                                   {"format", encoding.text()},
                                   {"kernel", each.kernel.empty() ? Json() : Json(each.kernel)},
                                   {"chained_us", each.chained_seconds * 1e6},
                                   {"alone_us", each.alone_seconds * 1e6},
                                   {"gb_per_s", rate * 1e-9},
                                   {"error", each.error}});
        table.push_back({shape_name(shape), std::to_string(each.tokens),
                         formatted("{:.1f}", each.chained_seconds * 1e6), formatted("{:.1f}", each.alone_seconds * 1e6),
                         gb_text(rate), share_text(rate), formatted("{:.1e}", each.error), each.kernel});
      }
      progress.advance(1);
    }
  }
  print(formatted("Matmul of {} by {}; GB/s counts the weights, chained", dtype_name(dtype_), encoding.text()), table);
}

void Benchmarks::add_quantize(const Options& options) {
  Table table = {{"NxK", "format", "quantize GB/s", "of copy", "dequantize GB/s", "of copy"}};
  for (const Shape& asked : shapes_or(options, {session_.is_gpu() ? Shape{8192, 28672} : Shape{2048, 8192}})) {
    Shape shape = asked;
    for (const int64_t room = check::bench_room(session_); check::codec_bytes(dtype_, shape) > room;) shape[0] /= 2;
    if (shape != asked) {
      note(formatted("Left out {} of the {} rows to quantize, which do not fit the memory.", asked[0] - shape[0],
                     asked[0]));
    }
    if (shape[0] == 0) continue;
    const bool is_chosen = !options.encoding.format.empty();
    for (const Encoding& encoding : is_chosen ? std::vector{options.encoding} : check::usual_encodings()) {
      if (!is_chosen && shape[1] % format_named(encoding.format).column_multiple != 0) {
        note(formatted("Left out {} at {}, whose rows are not whole blocks.", encoding.format, shape_name(shape)));
        continue;
      }
      const auto [encoding_rate, decoding_rate] = check::bench_codec(session_, dtype_, shape, encoding);
      json_["quantize"].push_back({{"n", shape[0]},
                                   {"k", shape[1]},
                                   {"format", encoding.text()},
                                   {"quantize_gb_per_s", encoding_rate ? Json(*encoding_rate * 1e-9) : Json()},
                                   {"dequantize_gb_per_s", decoding_rate * 1e-9}});
      table.push_back({shape_name(shape), encoding.text(), encoding_rate ? gb_text(*encoding_rate) : "",
                       encoding_rate ? share_text(*encoding_rate) : "", gb_text(decoding_rate),
                       share_text(decoding_rate)});
    }
  }
  print(formatted("From and to {}; GB/s counts bytes read plus written", dtype_name(dtype_)), table);
}

void Benchmarks::add_compress(const Options& options) {
  const std::vector<int64_t> usual = session_.is_gpu() ? std::vector<int64_t>{2048, 64} : std::vector<int64_t>{64};
  Table table = {{"field", "type", "MiB", "ratio", "compress GB/s", "finding the range", "decompress GB/s"}};
  for (const auto& [name, period] : fields_of(options)) {
    for (const int64_t megabytes : options.sizes.empty() ? usual : options.sizes) {
      if (megabytes << 20 > check::bench_room(session_) / 3) {
        note(formatted("Left out {} MiB of {} to compress, which does not fit the memory.", megabytes, name));
        continue;
      }
      const check::CompressorRates rates = check::bench_compressor(
          session_, {period, megabytes << 20, options.fill, options.level == "high" ? uint32_t{KL_COMPRESS_HIGH} : 0});
      json_["compress"].push_back({{"field", name},
                                   {"dtype", dtype_name(period.dtype)},
                                   {"bytes", megabytes << 20},
                                   {"ratio", rates.ratio},
                                   {"compress_gb_per_s", rates.compress * 1e-9},
                                   {"with_range_gb_per_s", rates.compress_with_range * 1e-9},
                                   {"decompress_gb_per_s", rates.decompress * 1e-9}});
      table.push_back({name, dtype_name(period.dtype), std::to_string(megabytes), formatted("{:.2f}", rates.ratio),
                       gb_text(rates.compress), gb_text(rates.compress_with_range), gb_text(rates.decompress)});
    }
  }
  print("Compression within 1e-3 of the range; GB/s counts the array", table);
}

bool Benchmarks::add_sparse(const Options& options) {
  const SparseSweep sweep = sweep_sparse(session_, options, json_["sparse"] = Json::array());
  for (const std::string& text : sweep.notes) note(text);
  if (options.csv) {
    print_csv(sweep.table);
  } else {
    print("Sparse products with warm caches; TOP/s counts the entries", sweep.table);
  }
  return sweep.read_all;
}

void Benchmarks::add_optimize() {
  constexpr int64_t kTensors = 64;
  const int64_t value_bytes = 2 * element_bytes(dtype_) + 3;
  const int64_t length =
      std::min<int64_t>(session_.is_gpu() ? 1 << 22 : 1 << 16, check::bench_room(session_) / value_bytes / kTensors);
  if (length == 0) return note("Left out the optimizers, which do not fit the memory.");
  Table table = {{"rule", "values", "ms", "GB/s", "of copy"}};
  for (const auto& [name, rule, moments] : {std::tuple("adamw", KL_RULE_ADAMW, 2), std::tuple("lion", KL_RULE_LION, 1),
                                            std::tuple("sgd", KL_RULE_SGD, 1)}) {
    const double seconds = check::bench_optimizer(session_, rule, dtype_, kTensors, length);
    const int64_t count = kTensors * length;
    const double rate = static_cast<double>(count * (3 * element_bytes(dtype_) + int64_t{2} * moments)) / seconds;
    json_["optimize"].push_back({{"rule", name}, {"values", count}, {"ms", seconds * 1e3}, {"gb_per_s", rate * 1e-9}});
    table.push_back({name, std::to_string(count), formatted("{:.2f}", seconds * 1e3), gb_text(rate), share_text(rate)});
  }
  print(formatted("A step for {} tensors of {} with 8-bit moments; GB/s counts bytes read plus written", kTensors,
                  dtype_name(dtype_)),
        table);
}

void Benchmarks::add_host(const Options& options) {
  constexpr int64_t kBytes = int64_t{2} << 30;
  if (!session_.is_gpu()) {
    if (!options.family.empty()) note("Left out host operands, which only a GPU has to copy.");
    return;
  }
  Table table = {{"memory", "plain upload", "quantize", "matmul", "plain download", "dequantize"}};
  for (const bool pinned : {true, false}) {
    const char* memory = pinned ? "pinned" : "ordinary";
    try {
      const check::HostRates rates = check::bench_host(session_, pinned, kBytes);
      json_["host"].push_back({{"pinned", pinned},
                               {"upload_gb_per_s", rates.upload * 1e-9},
                               {"download_gb_per_s", rates.download * 1e-9},
                               {"quantize_gb_per_s", rates.quantize * 1e-9},
                               {"dequantize_gb_per_s", rates.dequantize * 1e-9},
                               {"matmul_gb_per_s", rates.matmul * 1e-9}});
      table.push_back({memory, gb_text(rates.upload), gb_text(rates.quantize), gb_text(rates.matmul),
                       gb_text(rates.download), gb_text(rates.dequantize)});
    } catch (const Error& error) {
      if (error.status() != KL_NO_MEMORY) throw;
      note(formatted("Left out {} host memory: {}.", memory, error.what()));
    }
  }
  print("2 GiB of bf16 in host memory; GB/s counts that tensor", table);
}

void Benchmarks::add_msm(const Options& options) {
  const kl_status opened = kl_addon_open(session_.context(), "msm", nullptr);
  if (opened == KL_NO_BACKEND && options.family.empty()) return;
  kl::check(opened);
  const std::vector<int64_t> usual =
      session_.is_gpu() ? std::vector<int64_t>{1 << 16, 1 << 20} : std::vector<int64_t>{1 << 12};
  Table table = {{"curve", "terms", "ms", "operands"}};
  for (const std::string& curve : options.curves.empty() ? every_curve() : options.curves) {
    for (const int64_t terms : options.terms.empty() ? usual : options.terms) {
      const auto [seconds, is_from_host] =
          check::bench_msm(session_, msm_options(curve, options.group), options.batch, terms);
      const char* place = is_from_host || !session_.is_gpu() ? "host" : "device";
      json_["msm"].push_back({{"curve", curve},
                              {"group", options.group},
                              {"batch", options.batch},
                              {"terms", terms},
                              {"operands", place},
                              {"ms", seconds * 1e3}});
      table.push_back({curve, std::to_string(terms), formatted("{:.2f}", seconds * 1e3), place});
    }
  }
  print(formatted("Multi-scalar multiplication in {}, {} at once", options.group, options.batch), table);
}

std::string Benchmarks::share_text(double rate) const { return formatted("{:.0f}%", 100 * rate / copy_rate_); }

void Benchmarks::print(const std::string& title, const Table& table) const {
  write_("");
  write_(title);
  for (const std::string& line : table_lines(table)) write_(line);
}

bool Benchmarks::run(const Options& options) {
  const auto wanted = [&](const char* family) { return options.family.empty() || options.family == family; };
  if (wanted("matmul")) add_matmul(options);
  if (wanted("quantize")) add_quantize(options);
  if (wanted("compress")) add_compress(options);
  const bool read_all = !wanted("sparse") || add_sparse(options);
  if (wanted("optimize")) add_optimize();
  if (wanted("host")) add_host(options);
  if (wanted("msm")) add_msm(options);
  return read_all;
}

}  // namespace kernlet::cli
