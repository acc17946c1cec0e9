#include "core/cli/bench_sparse.hpp"

#include <nlohmann/json.hpp>

#include "core/base/paths.hpp"
#include "core/check/bench.hpp"
#include "core/files/sparse_file.hpp"

namespace kernlet::cli {
namespace {

template <class T>
std::vector<T> given_or(const std::vector<T>& given, const std::vector<T>& defaults) {
  return given.empty() ? defaults : given;
}

std::vector<std::string> matrices_in(const std::string& path) {
  if (std::error_code ignored; !fs::is_directory(path_from(path), ignored)) return {path};
  std::vector<std::string> found;
  for (const auto& entry : fs::recursive_directory_iterator(path_from(path))) {
    const std::string extension = lower_case(path_text(entry.path().extension()));
    if (!entry.is_directory() && (extension == ".mtx" || extension == ".smtx"))
      found.push_back(path_text(entry.path()));
  }
  if (found.empty()) files::refuse_path(path, "it holds no mtx or smtx files");
  std::ranges::sort(found);
  return found;
}

class Sweeper {
 public:
  Sweeper(const check::Session& session, const Options& options, Json& results)
      : session_(session), options_(options), results_(results) {}

  void add_files() {
    const std::vector<std::string> paths = matrices_in(options_.input);
    ProgressBar progress(paths.size());
    for (const std::string& path : paths) {
      std::optional<HostSparse> csr;
      try {
        csr = files::read_sparse_file(path).csr();
      } catch (const Error& error) {
        if (path == options_.input) throw;
        sweep.notes.push_back(formatted("Left out {}.", error.what()));
        sweep.read_all = false;
      }
      for (const int32_t vector_length : csr ? vector_lengths() : std::vector<int32_t>{}) {
        check::Entries entries = check::entries_of(csr->view());
        entries.rows *= entries.vector_length = vector_length;
        add_products(path, entries);
      }
      progress.advance(1);
    }
  }

  void add_random_patterns() {
    const int64_t side = session_.is_gpu() ? 4096 : 512;
    for (const Shape& shape : given_or(options_.shapes, {{side, side}})) {
      for (const double sparsity : given_or(options_.sparsities, {0.7, 0.9, 0.98})) {
        for (const int32_t vector_length : vector_lengths()) {
          check::Random random(1);
          add_products("random", check::random_entries(random, shape[0], shape[1], vector_length,
                                                       [&](int64_t) { return 1 - sparsity; }));
        }
      }
    }
  }

  SparseSweep sweep{
      {{"matrix", "rows", "columns", "sparsity", "operation", "v", "bits", "n", "us", "tops", "kernel", "chosen"}}};

 private:
  [[nodiscard]] std::vector<int32_t> vector_lengths() const { return given_or(options_.vector_lengths, {8}); }

  void add_products(const std::string& name, const check::Entries& entries) {
    for (const SparseTypes& types : given_or(options_.sparse_types, {{0, 8, 8}})) {
      for (const int64_t length : given_or(options_.lengths, {512})) {
        check::SparseProblem problem{false, types.dtype_for(types.sparse_bits), types.dtype_for(types.dense_bits),
                                     length, options_.every_kernel};
        const std::string bits = types.float_dtype != 0 ? dtype_name(types.float_dtype)
                                                        : formatted("{}x{}", types.sparse_bits, types.dense_bits);
        add_timings(name, entries, bits, problem);
        problem.is_sampled = true;
        if (types.sparse_bits == types.dense_bits) add_timings(name, entries, bits, problem);
      }
    }
  }

  void add_timings(const std::string& name, const check::Entries& entries, const std::string& bits,
                   const check::SparseProblem& problem) {
    const char* operation = problem.is_sampled ? "sddmm" : "spmm";
    const std::vector<check::SparseTiming> timings = check::bench_sparse(session_, entries, problem);
    if (timings.empty())
      sweep.notes.push_back(formatted("Left out {} of {} with {} columns, which does not fit the memory.", operation,
                                      name, problem.length));
    const auto count = static_cast<double>(entries.count());
    const double sparsity = 1 - count / static_cast<double>(std::max<int64_t>(entries.bands() * entries.columns, 1));
    for (const check::SparseTiming& timing : timings) {
      const double tops = 2e-12 * count * static_cast<double>(entries.vector_length * problem.length) / timing.seconds;
      const Json row = {name, entries.rows,   entries.columns,      sparsity, operation,     entries.vector_length,
                        bits, problem.length, timing.seconds * 1e6, tops,     timing.kernel, timing.is_chosen};
      Json& named = results_.emplace_back();
      std::vector<std::string>& cells = sweep.table.emplace_back();
      for (const Json& value : row) {
        named[sweep.table[0][cells.size()]] = value;
        cells.push_back(value.is_string()         ? value.get<std::string>()
                        : value.is_number_float() ? formatted("{:.5g}", value.get<double>())
                                                  : value.dump());
      }
    }
  }

  const check::Session& session_;
  const Options& options_;
  Json& results_;
};

}  // namespace

SparseSweep sweep_sparse(const check::Session& session, const Options& options, Json& results) {
  Sweeper sweeper(session, options, results);
  if (options.input.empty()) {
    sweeper.add_random_patterns();
  } else {
    sweeper.add_files();
  }
  return sweeper.sweep;
}

}  // namespace kernlet::cli
