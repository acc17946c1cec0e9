// The plain references for SpMM and SDDMM. They sum in 64 bits.
#include <algorithm>

#include "core/cpu/sparse/bands.hpp"
#include "core/cpu/sparse/operands.hpp"

namespace kernlet::cpu {
namespace {

using sparse::Product;

constexpr int kReferenceColumns = 256;

// `Value` holds an operand, and `Sum` a sum of their products.
template <class Value, class Sum>
void multiply_panel(const Product& p, i64 batch, i64 band, i64 first, sparse::Fault& fault) {
  const int rows = p.pattern.rows_in(band);
  const int columns = static_cast<int>(lesser<i64>(kReferenceColumns, p.length - first));
  Sum sums[sparse::kLongestVector][kReferenceColumns];
  for (int row = 0; row < rows; ++row) std::fill_n(sums[row], columns, 0);
  const sparse::Span span = p.pattern.entries_of(band, fault);
  for (i64 entry = span.begin; entry < span.end; ++entry) {
    const i64 source = p.pattern.column_of(band, entry, fault);
    if (source < 0) continue;
    Sum inputs[kReferenceColumns];
    for (int i = 0; i < columns; ++i) inputs[i] = p.b.at<Value>(batch, source, first + i);
    for (int row = 0; row < rows; ++row) {
      const Sum weight = p.value_of<Value>(batch, band, entry, row);
      for (int i = 0; i < columns; ++i) sums[row][i] += weight * inputs[i];
    }
  }
  for (int inside = 0; inside < rows; ++inside) {
    const i64 row = band * p.pattern.vector_length() + inside;
    for (int i = 0; i < columns; ++i)
      p.c.write(batch, row, first + i, {row, first + i}, static_cast<Value>(sums[inside][i]), fault);
  }
  if (fault.exists()) sparse::poison_rows(p.pattern, band, p.c.to, batch, {first, first + columns});
}

template <class Value, class Sum>
void sample_band(const Product& p, i64 batch, i64 band, i64 /*first*/, sparse::Fault& fault) {
  const sparse::Span span = p.pattern.vectors_of(band, fault);
  for (i64 entry = span.begin; entry < span.end; ++entry) {
    const i64 column = p.pattern.column_of(band, entry, fault);
    for (int inside = 0; column >= 0 && inside < p.pattern.vector_length(); ++inside) {
      const i64 row = band * p.pattern.vector_length() + inside;
      Sum sum = 0;
      for (i64 k = 0; row < p.pattern.rows.count && k < p.length; ++k)
        sum += static_cast<Sum>(p.a.at<Value>(batch, row, k)) * p.b.at<Value>(batch, column, k);
      p.write_sampled(batch, row, column, entry, static_cast<Value>(sum), fault);
    }
  }
  if (fault.exists()) sparse::poison_entries(p.pattern, band, p.c.to, batch, false);
}

using Kernel = void(const Product&, i64, i64, i64, sparse::Fault&);

void run(const Job& job, const Product& p, i64 panels, Kernel* of_integers, Kernel* of_floats, Kernel* of_doubles) {
  Kernel* kernel = sparse::is_integer(p.b.dtype) ? of_integers : p.b.dtype == KL_F64 ? of_doubles : of_floats;
  for_each_band(job, p.pattern, p.batches * panels, [&](i64 pass, i64 band, sparse::Fault& fault) {
    kernel(p, pass / panels, band, pass % panels * kReferenceColumns, fault);
  });
}

}  // namespace

void spmm_reference(const Job& job) {
  const Product p = sparse::Unpacker(job).spmm();
  run(job, p, divide_up<i64>(p.length, kReferenceColumns), multiply_panel<i64, i64>, multiply_panel<float, double>,
      multiply_panel<double, double>);
}

void sddmm_reference(const Job& job) {
  run(job, sparse::Unpacker(job).sddmm(), 1, sample_band<i64, i64>, sample_band<float, double>,
      sample_band<double, double>);
}

}  // namespace kernlet::cpu
