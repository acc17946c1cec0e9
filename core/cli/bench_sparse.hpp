// SpMM and SDDMM over files or random patterns, by vector length, types and columns.
#pragma once

#include "core/check/session.hpp"
#include "core/cli/commands.hpp"
#include "core/cli/output.hpp"

namespace kernlet::cli {

struct SparseSweep {
  Table table;
  std::vector<std::string> notes = {};
  bool read_all = true;
};

// `results` gets an object for each row of the table.
SparseSweep sweep_sparse(const check::Session& session, const Options& options, Json& results);

}  // namespace kernlet::cli
