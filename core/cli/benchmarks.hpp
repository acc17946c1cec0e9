// Runs each family's benchmark, and gives its results as JSON and as lines of text.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>

#include "core/check/session.hpp"
#include "core/cli/commands.hpp"
#include "core/cli/output.hpp"

namespace kernlet::cli {

class Benchmarks {
 public:
  // `first_result` is bench_first_result's. `write` gets each line of text as soon as it is known.
  Benchmarks(const Options& options, std::optional<double> first_result, std::function<void(const std::string&)> write);

  // Runs the options' family, or all. False if a file could not be read.
  bool run(const Options& options);

  [[nodiscard]] const check::Session& session() const { return session_; }
  // Its "notes" say what was left out.
  [[nodiscard]] const Json& json() const { return json_; }

 private:
  void add_matmul(const Options& options);
  void add_quantize(const Options& options);
  void add_compress(const Options& options);
  bool add_sparse(const Options& options);
  void add_optimize();
  void add_host(const Options& options);
  void add_msm(const Options& options);

  void note(const std::string& text) { json_["notes"].push_back(text); }
  [[nodiscard]] std::string share_text(double rate) const;
  void print(const std::string& title, const Table& table) const;

  std::function<void(const std::string&)> write_;
  int32_t dtype_;
  check::Session session_;
  double copy_rate_;
  Json json_;
};

}  // namespace kernlet::cli
