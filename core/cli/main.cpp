// The kernlet command: its arguments and exit codes.
#include <CLI/CLI.hpp>

#include "core/base/settings.hpp"
#include "core/base/text.hpp"
#include "core/check/encodings.hpp"
#include "core/check/selftest.hpp"
#include "core/check/tune.hpp"
#include "core/cli/commands.hpp"
#include "core/cli/mixes.hpp"
#include "core/cli/msm.hpp"
#include "core/cli/output.hpp"
#include "core/cli/values.hpp"
#include "core/files/inputs.hpp"
#include "core/files/model_archive.hpp"

namespace kernlet::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kWrongUsage = 2;

// Makes the library's own refusal of a value a usage error.
template <class Check>
CLI::Validator accepted_by(const Check& check) {
  return {[check](const std::string& value) {
            try {
              check(value);
              return std::string();
            } catch (const Error& error) {
              return std::string(error.what());
            }
          },
          ""};
}

void check_encoding(const Encoding& encoding) {
  if (encoding.format.empty()) return;
  try {
    Encoding own = encoding;
    if (std::ranges::count(names_of_mixes(), own.format) > 0) own.format = "q4_k";  // A mix has no choices either.
    describe_quantized(host_tensor(nullptr, KL_F32, {0}), own);
  } catch (const Error& error) {
    throw CLI::ValidationError("--format " + encoding.text(), error.what());
  }
}

class Parser {
 public:
  Parser() {
    app_.allow_windows_style_options(false);  // A path may start with a slash there too.
    app_.require_subcommand(0, 1);
    app_.failure_message([](const CLI::App*, const CLI::Error& error) {
      return printable(error.what()) + "\nRun with --help for more information.\n";
    });
    app_.set_version_flag("--version",
                          formatted("kernlet {}.{}.{}", KL_VERSION_MAJOR, KL_VERSION_MINOR, KL_VERSION_PATCH));
    add_common(app_);
    add_doctor();
    add("demo", "Run every family once on built-in data", demo);
    add_selftest();
    add_bench();
    add_tune();
    add("inspect", "Describe a file, a model's folder, a sparse matrix or a compressed stream", inspect)
        .add_option("FILE", options_.input)
        ->required();
    add_quantize();
    add_dequantize();
    add_matmul();
    add_spmm();
    add_compress();
    add_decompress();
    add_msm();
  }

  int run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : kWrongUsage;
    }
    if (command_ != nullptr) return run_on_inputs();
    std::fputs(app_.help().c_str(), stderr);
    return kWrongUsage;
  }

 private:
  using Command = int (*)(const Options&);

  // An input that changes under a command can fail it in any way, so that cause is named first.
  int run_on_inputs() {
    files::record_inputs();
    try {
      const int code = command_(options_);
      if (options_.output.empty()) files::require_inputs_unchanged();  // An output's commit has checked.
      return code;
    } catch (const std::exception&) {
      files::require_inputs_unchanged();
      throw;
    }
  }

  void add_common(CLI::App& app) {
    app.add_option("--device", options_.context.device, "auto (the default), cpu, cuda or cuda:N")
        ->check(accepted_by([](const std::string& device) { std::ignore = parse_device("it", device); }));
    app.add_option("--memory-limit", options_.context.memory_limit,
                   "The most device memory to use, such as 2GiB or 50%")
        ->check(accepted_by([](const std::string& limit) { std::ignore = parse_memory_limit("it", limit); }));
    app.add_flag("--json", options_.json, "Print the result as JSON");
  }

  CLI::App& add(const char* name, const char* summary, Command command) {
    CLI::App& sub = *app_.add_subcommand(name, summary);
    sub.callback([this, command] { command_ = command; });
    add_common(sub);
    return sub;
  }

  // An option whose text `parse` turns into `value`, or refuses as wrong usage.
  template <class Value, class Parse>
  static CLI::Option* add_parsed(CLI::App& sub, const char* name, Value& value, const Parse& parse,
                                 const std::string& meaning) {
    return sub
        .add_option_function<std::string>(
            name, [&value, parse](const std::string& text) { value = parse(text); }, meaning)
        ->check(accepted_by(parse));
  }

  template <class Value>
  static CLI::Option* add_list(CLI::App& sub, const char* name, std::vector<Value>& values,
                               const std::string& meaning) {
    return with_commas(sub.add_option(name, values, meaning));
  }

  template <class Value, class Parse>
  static void add_parsed_list(CLI::App& sub, const char* name, std::vector<Value>& values, const Parse& parse,
                              const std::string& meaning) {
    const auto parse_all = [&values, parse](const std::vector<std::string>& texts) {
      std::ranges::transform(texts, std::back_inserter(values), parse);
    };
    with_commas(sub.add_option_function<std::vector<std::string>>(name, parse_all, meaning))->check(accepted_by(parse));
  }

  static CLI::Option* with_commas(CLI::Option* option) {
    return option->description(option->get_description() + "; several with commas")
        ->delimiter(',')
        ->allow_extra_args(false);
  }

  CLI::Option* add_dtype(CLI::App& sub, const std::string& meaning,
                         const std::vector<int32_t>& dtypes = {KL_F32, KL_F16, KL_BF16}) {
    std::map<std::string, int32_t> named;
    for (const int32_t dtype : dtypes) named[dtype_name(dtype)] = dtype;
    return sub
        .add_option_function<std::string>(
            "--dtype", [this, named](const std::string& name) { options_.dtype = named.at(name); }, meaning)
        ->check(CLI::IsMember(named));
  }

  void add_force(CLI::App& sub) { sub.add_flag("--force", options_.force, "Replace the output if it exists"); }

  CLI::Option* add_encoding(CLI::App& sub, bool to_store, std::vector<std::string> names = {},
                            CLI::App* group = nullptr) {
    Encoding& encoding = options_.encoding;
    for (const FormatInfo& format : every_format()) {
      if (!to_store || format.has_encoder) names.push_back(format.name);
    }
    CLI::Option* format =
        (group != nullptr ? *group : sub)
            .add_option("--format", encoding.format, to_store ? "The format to write" : "Only this format")
            ->transform(CLI::IsMember(names, CLI::ignore_case));
    sub.add_option_function<std::string>(
           "--block-size", [&encoding](const std::string& text) { parse_block(text, encoding); },
           "Values that share a scale: a count, row, or for FP8 also tensor or ROWSxCOLUMNS")
        ->check(accepted_by([](const std::string& text) {
          Encoding unused;
          parse_block(text, unused);
        }))
        ->needs(format);
    sub.add_flag("--nested", encoding.nested, "nf4, fp4: quantize the scales too (double quantization)")->needs(format);
    sub.add_flag("--zero-points", encoding.zero_points, "Grouped formats: give each group a zero of its own")
        ->needs(format);
    sub.parse_complete_callback([&encoding] {
      if (encoding.format != check::kDenseName) check_encoding(encoding);
    });
    return format;
  }

  static CLI::IsMember curve_names() { return CLI::IsMember(every_curve(), CLI::ignore_case); }

  void add_group(CLI::App& sub, const std::string& meaning) {
    sub.add_option("--group", options_.group, meaning)->transform(CLI::IsMember({"g1", "g2"}, CLI::ignore_case));
  }

  void add_doctor() {
    CLI::App& sub = add("doctor", "Show the driver, the GPUs, the plugins and what to install", doctor);
    CLI::Option* check = sub.add_flag("--check", options_.check, "Run a kernel on each GPU, and fail if one cannot");
    CLI::Option* warm =
        sub.add_flag("--warm", options_.warm, "Load every kernel on each GPU, which fills the jit plugin's cache");
    CLI::Option* gpus =
        sub.add_option("--gpus", options_.gpus, "Ask whether this install covers these GPUs, such as 7.5,8.6")
            ->delimiter(',')
            ->excludes(check)
            ->excludes(warm)
            ->check(accepted_by([](const std::string& gpu) { coverage_of(gpu, "13.0"); }));
    CLI::Option* driver = sub.add_option("--driver", options_.driver,
                                         "Their driver: a CUDA version such as 12.4, or a release such as 550")
                              ->needs(gpus)
                              ->check(accepted_by([](const std::string& version) { coverage_of("9.0", version); }));
    gpus->needs(driver);
  }

  void add_selftest() {
    CLI::App& sub = add("selftest", "Check this machine's backend against the reference", selftest);
    sub.add_option("FAMILY", options_.family, "A family or an installed add-on. By default, all")
        ->check([](const std::string& name) {
          const std::vector<std::string> known = check::selftest_parts();
          return std::ranges::count(known, name) > 0 ? "" : formatted("{} not in {{{}}}", name, join(known, ","));
        });
    sub.add_flag("--quick", options_.quick, "Run every kernel on the small cases only, for a race checker");
    sub.add_flag("--large", options_.large, "Add tensors of over 2^31 values (needs 6 GB on the device)")
        ->excludes("--quick");
  }

  void add_bench() {
    CLI::App& sub = add("bench", "Measure speed beside the device's ceiling", bench);
    sub.add_option("FAMILY", options_.family, "By default, all")
        ->check(CLI::IsMember({"matmul", "quantize", "compress", "sparse", "optimize", "host", "msm"}));
    sub.add_option("MATRICES", options_.input,
                   "For sparse: an mtx or smtx file, or a folder of them (default: random patterns)");
    add_parsed_list(sub, "--shape", options_.shapes, parse_matrix_shape, "Weights, as NxK");
    add_list(sub, "--tokens", options_.tokens, "Rows of input, M (default 1,16)")->check(CLI::Range(1, 1 << 20));
    add_dtype(sub, "The dense type (default bf16)");
    add_encoding(sub, false);
    sub.add_flag("--every-kernel", options_.every_kernel, "Also time each kernel that takes a product");
    sub.add_option("--field", options_.fields,
                   "To compress: an npy file, or a raw one whose name ends in its type, as in .f32")
        ->allow_extra_args(false);
    add_list(sub, "--megabytes", options_.sizes, "To compress: the MiB that each field is repeated to")
        ->check(CLI::Range(1, 1 << 20));
    add_fill(sub);
    add_level(sub);
    add_list(sub, "--vector-length", options_.vector_lengths,
             "For sparse: V, which each entry is widened to (default 8)")
        ->check(CLI::IsMember({1, 2, 4, 8}));
    add_parsed_list(sub, "--bits", options_.sparse_types, parse_sparse_types,
                    "For sparse: such as 8 (the default), 16x8 or f16");
    add_list(sub, "--columns", options_.lengths, "For sparse: N of SpMM and K of SDDMM (default 512)")
        ->check(CLI::Range(1, 1 << 24));
    add_list(sub, "--sparsity", options_.sparsities, "For sparse: of the random patterns (default 0.7,0.9,0.98)")
        ->check(CLI::Range(0.0, 1.0))
        ->excludes("MATRICES");
    add_list(sub, "--curve", options_.curves, "For msm: the curve (default: all)")->transform(curve_names());
    add_group(sub, "For msm: g1 (the default) or g2");
    add_list(sub, "--terms", options_.terms, "For msm: the length of a sum")->check(CLI::Range(1, 1 << 28));
    sub.add_option("--batch", options_.batch, "For msm: the sums that share their points")
        ->check(CLI::Range(1, 1 << 20));
    sub.add_flag("--csv", options_.csv, "For sparse: print CSV")->excludes("--json");
    sub.add_option("--report", options_.output, "Write a page of results and selftest to send us (kernlet-report.txt)")
        ->expected(0, 1)
        ->default_str("kernlet-report.txt")
        ->excludes("--csv");
    add_force(sub);
    sub.parse_complete_callback([this] {
      check_encoding(options_.encoding);
      if (!options_.output.empty() && (options_.family == "host" || options_.family == "msm"))
        throw CLI::ValidationError("--report does not cover the family " + options_.family);
      if ((options_.csv || !options_.input.empty()) && options_.family != "sparse")
        throw CLI::ValidationError("MATRICES and --csv need the family sparse");
    });
  }

  void add_tune() {
    CLI::App& sub = add("tune", "Find the fastest matmul kernels on this GPU, for every later program", tune);
    sub.add_option("MODEL", options_.input, "A model's folder, or a safetensors or GGUF file (default: common layers)");
    add_parsed_list(sub, "--shape", options_.shapes, parse_matrix_shape, "Without a model: weights, as NxK");
    sub.get_option("--shape")->excludes("MODEL");
    add_list(sub, "--tokens", options_.tokens, "Rows of input, M (default: the powers of two up to 4096)")
        ->check(CLI::Range(1, 1 << 20));
    add_dtype(sub, "Only this type of input");
    add_encoding(sub, false, {check::kDenseName})
        ->description("The format of those weights, or of a model's that are not quantized");
    sub.add_option("--seconds", options_.seconds, "The time to spend (default 60)")->check(CLI::NonNegativeNumber);
    sub.add_flag("--every-kernel", options_.every_kernel, "Also time the choices that are unlikely to win");
    sub.add_option("--output", options_.output, "The folder for the tuning file (default: the user's cache)");
  }

  void add_quantize() {
    CLI::App& sub = add("quantize", "Quantize the layers of a model", quantize);
    sub.add_option("IN", options_.input, "A model's folder, or a safetensors, GGUF or npy file")->required();
    sub.add_option("OUT", options_.output, "What to write: safetensors if it ends so, or else as IN is")->required();
    CLI::App& goal = *sub.add_option_group("Goal")->require_option(1);
    add_encoding(sub, true, names_of_mixes(), &goal)
        ->description("The format to write, or for GGUF a mix such as q4_k_m");
    add_parsed(goal, "--size", options_.size, parse_size, "Choose each tensor's format so that OUT fits, as in 4.5GB");
    add_parsed(goal, "--bits", options_.bits, parse_bits_per_weight,
               "The same, for a mean number of bits for each weight");
    CLI::Option* imatrix = sub.add_option("--imatrix", options_.imatrix, "An importance file of llama.cpp's");
    CLI::Option* text = sub.add_option("--calibration", options_.calibration,
                                       "A UTF-8 text to run the model on, for the least loss (needs PyTorch)")
                            ->excludes(imatrix);
    sub.add_option("--calibration-tokens", options_.calibration_tokens, "The most tokens of it to use (default 262144)")
        ->check(CLI::Range(int64_t{256}, int64_t{1} << 24))
        ->needs(text);
    sub.add_option("--model", options_.model, "Run this folder on the text, if IN is not a model that kernlet can run")
        ->needs(text);
    sub.add_flag("--no-search", options_.no_search,
                 "Round plainly, which gives bitsandbytes' and llama.cpp's own bytes")
        ->excludes(imatrix)
        ->excludes(text)
        ->needs(goal.get_option("--format"));
    sub.add_option("--chart", options_.chart, "Draw the error by layer in this SVG file");
    sub.add_option("--include", options_.include,
                   "Also quantize the tensors that match this pattern, such as '*embed*'")
        ->allow_extra_args(false);
    sub.add_option("--exclude", options_.exclude, "Leave alone the tensors that match this pattern")
        ->allow_extra_args(false);
    add_force(sub);
  }

  void add_dequantize() {
    CLI::App& sub = add("dequantize", "Decode the quantized tensors of a model", dequantize);
    sub.add_option("IN", options_.input, "A model's folder, or a safetensors or GGUF file")->required();
    sub.add_option("OUT", options_.output, "What to write: npy or safetensors if it ends so, or else as IN is")
        ->required();
    sub.add_option("--tensor", options_.tensor, "Write only this one");
    add_dtype(sub, "Decode to this type (default: the original, if the file says, or else f32)");
    add_force(sub);
  }

  void add_matmul() {
    CLI::App& sub = add("matmul", "Multiply an input by a quantized tensor, transposed", matmul);
    sub.add_option("WEIGHTS", options_.weights, "A model's folder, or a safetensors or GGUF file")->required();
    sub.add_option("--tensor", options_.tensor, "The quantized tensor [N, K], if the file has several");
    sub.add_option("--input", options_.input, "An npy file [..., K]")->required();
    sub.add_option("--output", options_.output, "The npy file to write [..., N]")->required();
    sub.add_option("--bias", options_.bias, "Add this tensor of WEIGHTS");
    add_dtype(sub, "Round the input to this type first");
    add_force(sub);
  }

  void add_spmm() {
    CLI::App& sub = add("spmm", "Multiply a sparse matrix by an input", spmm);
    sub.add_option("MATRIX", options_.weights, "A Matrix Market or smtx file [M, K]")->required();
    sub.add_option("--input", options_.input, "An npy file [K], or [..., K, N]")->required();
    sub.add_option("--output", options_.output, "The npy file to write [M], or [..., M, N]")->required();
    add_dtype(sub, "Round the input to this type first", {KL_F64, KL_F32, KL_F16, KL_BF16});
    add_parsed(
        sub, "--bits", options_.sparse_types, [](const std::string& text) { return std::vector{parse_bits(text)}; },
        "Quantize both to integers: such as 8, or 16x8 for the matrix and the input")
        ->excludes("--dtype");
    sub.add_option("--vector-length", options_.vector_lengths,
                   "Store vectors of so many rows, filled with zeros (default 1)")
        ->expected(1)
        ->allow_extra_args(false)
        ->check(CLI::IsMember({1, 2, 4, 8}));
    add_force(sub);
  }

  void add_fill(CLI::App& sub) {
    add_parsed(sub, "--fill", options_.fill, parse_real, "The value that marks missing data, which is kept exactly");
  }

  void add_compress() {
    CLI::App& sub = add("compress", "Compress an array within a bound on its error, or a model without loss", compress);
    sub.add_option("IN", options_.input,
                   "An npy or raw file, or - for standard input; or a safetensors or GGUF file, or a folder")
        ->required();
    sub.add_option("OUT", options_.output, "The stream to write, or - for standard output")->required();
    CLI::App& bounds = *sub.add_option_group("Bound")->require_option(0, 1);
    add_parsed(bounds, "--abs", options_.bound, parse_bound, "The largest error; 0 is lossless");
    add_parsed(bounds, "--rel", options_.bound, parse_bound, "The same, as a share of the range")
        ->each([this](const std::string&) { options_.bound_flags = KL_COMPRESS_OF_RANGE; });
    add_parsed(bounds, "--rms", options_.bound, parse_bound, "The same, as a share of the root mean square")
        ->each([this](const std::string&) { options_.bound_flags = KL_COMPRESS_OF_RMS; });
    add_fill(sub);
    add_dtype(sub, "The type of a raw input", {KL_F32, KL_F64, KL_F16, KL_BF16});
    add_parsed(sub, "--shape", options_.shape, parse_shape, "Its shape, such as 41x128x128 (default: one axis)");
    add_level(sub);
    add_force(sub);
    sub.parse_complete_callback([this] {
      if (!options_.bound && !files::is_model(options_.input))
        throw CLI::RequiredError("One of --abs, --rel and --rms");
    });
  }

  void add_level(CLI::App& sub) {
    sub.add_option("--level", options_.level, "fast (the default), or high for smaller streams")
        ->check(CLI::IsMember({"fast", "high"}));
  }

  void add_decompress() {
    CLI::App& sub = add("decompress", "Decode a compressed stream", decompress);
    sub.add_option("IN", options_.input, "The stream, or - for standard input")->required();
    sub.add_option("OUT", options_.output, "What to write: npy if it ends so, or else raw; - for standard output")
        ->required();
    add_parsed(sub, "--range", options_.range, parse_range,
               "Only the values START:STOP, counted from 0 in row-major order");
    add_parsed_list(sub, "--box", options_.box, parse_range, "Only a box, as START:STOP for each axis");
    sub.get_option("--box")->excludes("--range");
    sub.add_flag("--npy", options_.npy, "Write npy, whatever OUT is called");
    CLI::Option* from = sub.add_option("--from", "Read another program's stream, which needs the next four options")
                            ->check(CLI::IsMember({"cuszp"}))
                            ->excludes("--box");
    for (CLI::Option* fact :
         {sub.add_option("--mode", options_.mode, "cuSZp's mode")->check(CLI::IsMember({"fixed", "plain", "outlier"})),
          add_dtype(sub, "The type that it compressed", {KL_F32, KL_F64}),
          add_parsed(sub, "--shape", options_.shape, parse_shape, "The number of values, or their shape"),
          add_parsed(sub, "--abs", options_.bound, parse_bound, "The absolute bound that it used")}) {
      fact->needs(from);
      from->needs(fact);
    }
    add_force(sub);
  }

  void add_msm() {
    CLI::App& sub = add("msm", "Sum scalars times points of a curve (needs the add-on kernlet-msm)", msm);
    sub.add_option("POINTS", options_.input, "Compressed points, one after another")->required();
    sub.add_option("SCALARS", options_.scalars, "As many big-endian scalars of 32 bytes")->required();
    sub.add_option("--curve", options_.curves)
        ->transform(curve_names())
        ->required()
        ->expected(1)
        ->allow_extra_args(false);
    add_group(sub, "g1 (the default) or g2");
    sub.add_option("--encoding", options_.point_encoding,
                   "Of the points and the sum (default gnark, which is Zcash's on BLS curves)")
        ->transform(CLI::IsMember({"gnark", "zcash", "arkworks"}, CLI::ignore_case));
    sub.add_flag("--trusted", options_.trusted, "Do not check that the points are in the subgroup");
  }

  CLI::App app_{"Quantization, quantized and sparse products and error-bounded compression, on the CPU or a GPU.",
                "kernlet"};
  Options options_;
  Command command_ = nullptr;
};

}  // namespace

int run_command(int argc, char** argv) {
  try {
    const int code = Parser().run(argc, argv);
    if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return code;
    tell("cannot write to standard output");
  } catch (const std::bad_alloc&) {
    tell("the host is out of memory");
  } catch (const std::exception& error) {
    tell(error.what());
  }
  return kFailure;
}

}  // namespace kernlet::cli
