// The commands on a model's file or folder, which is compressed without loss.
#include <nlohmann/json.hpp>

#include "core/check/bench/timer.hpp"
#include "core/cli/streams.hpp"
#include "core/files/inputs.hpp"
#include "core/files/model_archive.hpp"

namespace kernlet::cli {
namespace {

double ratio_of(const files::ArchiveTotals& totals) {
  return static_cast<double>(totals.bytes) / static_cast<double>(totals.archive_bytes);
}

std::string files_text(const files::ArchiveTotals& totals) {
  return formatted("{} file{}", totals.files, totals.files == 1 ? "" : "s");
}

}  // namespace

int compress_model(const Options& options) {
  const kl::Context context = create_context(options.context);
  files::allow_in_place(options.input, options.output);
  files::ArchiveTotals totals;
  const double seconds = check::host_seconds([&] {
    ProgressBar progress(files::model_bytes(options.input));
    totals = files::write_model_archive(context.get(), options.input, options.output, options.force,
                                        [&](int64_t bytes) { progress.advance(bytes); });
  });
  print_result(options,
               {{"output", options.output},
                {"files", totals.files},
                {"bytes_before", totals.bytes},
                {"bytes_after", totals.archive_bytes},
                {"ratio", ratio_of(totals)},
                {"bound", 0},
                {"gb_per_s", rate_json(totals.bytes, seconds)}},
               formatted("Compressed {} from {} to {} without loss: ratio {:.3f}, at {}.", files_text(totals),
                         size_text(totals.bytes), size_text(totals.archive_bytes), ratio_of(totals),
                         rate_text(totals.bytes, seconds)));
  return 0;
}

int decompress_model(const Options& options, files::Source& source, bool only_inspects) {
  if (options.range || !options.box.empty() || options.npy)
    source.refuse("it holds a model's files, so --range, --box and --npy do not apply");
  const kl::Context context = create_context(options.context);
  const bool writes = !only_inspects && options.output != "/dev/null";
  files::ArchiveTotals totals;
  const double seconds = check::host_seconds([&] {
    ProgressBar progress(source.remaining().value_or(0));
    totals = files::read_model_archive(context.get(), source, writes ? std::optional(options.output) : std::nullopt,
                                       options.force, [&](int64_t bytes) { progress.advance(bytes); });
  });
  if (only_inspects) {
    print_result(
        options,
        {{"path", options.input},
         {"kind", "archive"},
         {"bytes", totals.archive_bytes},
         {"files", totals.files},
         {"decoded_bytes", totals.bytes},
         {"ratio", ratio_of(totals)}},
        formatted("{}: a model's archive, {}\n{}, {} decoded, ratio {:.3f}", printable(source.name()),
                  size_text(totals.archive_bytes), files_text(totals), size_text(totals.bytes), ratio_of(totals)));
  } else {
    print_result(options,
                 {{"output", options.output},
                  {"files", totals.files},
                  {"bytes", totals.bytes},
                  {"gb_per_s", rate_json(totals.bytes, seconds)}},
                 formatted("Decompressed {}, {}, at {}.", files_text(totals), size_text(totals.bytes),
                           rate_text(totals.bytes, seconds)));
  }
  return 0;
}

}  // namespace kernlet::cli
