// SDDMM, for a group of a band's entries at a time. They share each slice of a that is converted.
#include "core/cpu/sparse/operands.hpp"

namespace kernlet::cpu {
namespace {

constexpr int kGroupEntries = 64;

// `Total` is the type that adds up the slices' dot products.
template <class Real, class Total>
void sample_group(const Variant& variant, const sparse::Product& p, i64 batch, i64 band, sparse::Span group,
                  sparse::Fault& fault) {
  const i64 first_row = band << p.pattern.vector_shift;
  const int rows = p.pattern.rows_in(band);
  const i64 count = group.end - group.begin;
  i64 columns[kGroupEntries];
  Total totals[kGroupEntries * sparse::kLongestVector];
  std::fill_n(totals, count << p.pattern.vector_shift, Total{});
  for (i64 i = 0; i < count; ++i) columns[i] = p.pattern.column_of(band, group.begin + i, fault);
  for (i64 first = 0; first < p.length; first += kExactTerms) {
    const auto length = static_cast<int>(lesser<i64>(p.length - first, kExactTerms));
    alignas(64) Real buffers[sparse::kLongestVector + 1][kExactTerms];
    const Real* left[sparse::kLongestVector];
    for (int row = 0; row < rows; ++row)
      left[row] = slice_of(variant, p.a, batch, first_row + row, first, length, buffers[row]);
    for (i64 i = 0; i < count; ++i) {
      if (columns[i] < 0) continue;
      const Real* right = slice_of(variant, p.b, batch, columns[i], first, length, buffers[rows]);
      for (int row = 0; row < rows; ++row)
        totals[(i << p.pattern.vector_shift) + row] +=
            static_cast<Total>(sparse_loops<Real>(variant).dot(left[row], right, length));
    }
  }
  for (i64 i = 0; i < count; ++i) {
    for (int row = 0; columns[i] >= 0 && row < p.pattern.vector_length(); ++row)
      p.write_sampled(batch, first_row + row, columns[i], group.begin + i, totals[(i << p.pattern.vector_shift) + row],
                      fault);
  }
}

void sddmm_by_groups(const Job& job) {
  const sparse::Product p = sparse::Unpacker(job).sddmm();
  const bool is_exact = sparse::is_integer(p.b.dtype);
  const auto sample = needs_doubles(p) ? (is_exact ? sample_group<double, i64> : sample_group<double, double>)
                                       : (is_exact ? sample_group<float, i64> : sample_group<float, float>);
  for_each_band(job, p.pattern, p.batches, [&](i64 batch, i64 band, sparse::Fault& fault) {
    const sparse::Span span = p.pattern.vectors_of(band, fault);
    for (i64 begin = span.begin; begin < span.end; begin += kGroupEntries)
      sample(*job.variant, p, batch, band, {begin, lesser(begin + kGroupEntries, span.end)}, fault);
    if (fault.exists()) sparse::poison_entries(p.pattern, band, p.c.to, batch, false);
  });
}

}  // namespace

template <>
Kernels kernels_of<op::Sddmm>() {
  return {.reference = sddmm_reference, .on_variant = sddmm_by_groups};
}

}  // namespace kernlet::cpu
