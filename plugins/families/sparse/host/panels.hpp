// Parts of a sparse product, and the copies that a kernel needs of their operands.
#pragma once

#include "plugins/families/sparse/host/kernels.hpp"
#include "plugins/families/sparse/jobs.hpp"
#include "plugins/host/operations.hpp"

namespace kernlet::plugin {

using sparse::Span;

// The lengths of the batch, the sparse matrix's rows, and SpMM's N or SDDMM's columns.
struct PanelShape {
  i64 batches;
  i64 rows;
  i64 columns;
};

// SpMM or SDDMM, seen in the same way: c = a times b.
struct SparseProblem {
  sparse::Product whole;
  bool is_sampled;  // SDDMM.

  [[nodiscard]] PanelShape shape() const {
    return {whole.batches, whole.pattern.rows.count, is_sampled ? whole.pattern.columns.count : whole.length};
  }
  [[nodiscard]] i64 depth() const { return is_sampled ? whole.length : whole.pattern.columns.count; }

  // Rows start at a multiple of 16, and columns of 2.
  [[nodiscard]] SparseProblem part(Span batches, Span rows, Span columns) const;
};

// The pitch of a copy whose lines have so many values.
i64 arranged_pitch(int dtype, i64 length);
int arranged_type(int dtype);

// Whether the matrices' lines run the right way, and are whole, aligned chunks.
bool is_arranged(const sparse::Matrices& matrices, bool by_columns, i64 length);

// Queues the copy on the helper kernel arrange_lines, and gives the copy.
sparse::Matrices arrange(Backend& backend, const Job& job, uint32_t kernel, const sparse::Matrices& from,
                         bool by_columns, i64 batches, i64 lines, i64 length, u8* to);

// The type in which the tiled kernels take SpMM's values.
int expanded_type(const sparse::Product& product);

// Queues the helper kernel widen_values, which converts the integers of 2:4 to b's floats.
sparse::Matrices widen(Backend& backend, const Job& job, uint32_t kernel, const sparse::Product& product, u8* to);

// Queues the helper kernel expand_bands, which writes the rows of SpMM's sparse matrix in full.
sparse::Matrices expand(Backend& backend, const Job& job, uint32_t kernel, const sparse::Product& product, u8* to,
                        u8* marks);

}  // namespace kernlet::plugin
