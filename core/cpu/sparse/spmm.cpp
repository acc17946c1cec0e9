// SpMM, a panel of b's columns at a time. The panel is packed into the scratch, unless b serves as it is.
#include <utility>

#include "core/cpu/prefetch.hpp"
#include "core/cpu/sparse/operands.hpp"

namespace kernlet::cpu {
namespace {

constexpr i64 kWidestPanel = 256;
constexpr i64 kRowsAhead = 4;

// A panel's slices of the rows of b and c are too short for the hardware prefetcher.
[[gnu::always_inline]] inline void prefetch_slice(const sparse::Matrices& matrices, i64 batch, i64 row, i64 first,
                                                  int length) {
  if (matrices.by_columns) return;
  const i64 bits = sparse::bits_in(matrices.dtype);
  prefetch_bytes(matrices.line(batch, row) + first * bits / 8, length * bits / 8);
}

// It samples the middle of the piece, so that every thread has the same answer.
bool has_even_rows(const sparse::Pattern& pattern) {
  constexpr i64 kSampled = 32;
  const i64 first = greater<i64>(pattern.rows.count - kSampled, 0) / 2;
  const auto offset = [&](i64 row) { return static_cast<u64>(load_index(pattern.offsets, pattern.wide_offsets, row)); };
  i64 changes = 0;
  for (i64 row = first + 1; row < lesser(first + kSampled, pattern.rows.count); ++row)
    changes += offset(row + 1) - offset(row) != offset(row) - offset(row - 1) ? 1 : 0;
  return changes <= kSampled / 4;
}

// How b is cut into panels. A packed panel's rows start on cache lines, and it fits L2 if they can still be long
// enough. That is worth a copy even of a b that needs no conversion, if each row is used often.
template <class Real>
struct PanelShape {
  static constexpr i64 kLine = kLineBytes / sizeof(Real);

  PanelShape(const Job& job, const sparse::Product& p) {
    const bool has_small_cache = job.variant->needs == InstructionSet::kAvx2;  // Most processors without AVX-512 do.
    const i64 cached_bytes = has_small_cache ? 1 << 19 : 1 << 20;
    constexpr i64 kMostBytes = 64'000'000;
    const i64 column = greater<i64>(p.pattern.columns.count, 1) * i64{sizeof(Real)};
    const i64 cached = cached_bytes / column / kLine * kLine;
    const i64 most = greater<i64>(kMostBytes / column, 1);
    const i64 wanted = cached >= (has_small_cache ? 2 : 4) * kLine ? cached : 4 * kLine;
    width = lesser(lesser(p.length, kWidestPanel), lesser(wanted, most >= kLine ? most / kLine * kLine : most));
    pitch = width > kLine / 2 && most >= kLine ? round_up(width, kLine) : width;
    bytes = column * pitch;
  }

  i64 width;
  i64 pitch;
  i64 bytes;
};

// Under a memory limit, pieces of one shape must need the same scratch. So this does not ask for a piece's entries.
template <class Real>
bool is_packed(const sparse::Product& p) {
  const bool is_reused = p.pattern.entries.whole >= 8 * p.pattern.columns.whole && p.length > 1;
  return !is_ready<Real>(p.b) || is_reused;
}

template <class Real>
i64 panel_bytes(const Job& job, const sparse::Product& p) {
  return is_packed<Real>(p) ? PanelShape<Real>(job, p).bytes : 0;
}

template <class Real>
class Panel {
 public:
  Panel(const Job& job, const sparse::Product& p, i64 batch, i64 first, int length)
      : variant_(*job.variant), p_(p), batch_(batch), first_(first), length_(length) {
    if (!is_packed<Real>(p)) {
      rows_ = p.b.line(batch, 0) + first * sizeof(Real);
      pitch_ = p.b.pitch;
      return;
    }
    auto* packed = static_cast<Real*>(job.call().scratch.data);
    const i64 pitch = PanelShape<Real>(job, p).pitch;
    rows_ = reinterpret_cast<const u8*>(packed);
    pitch_ = pitch * i64{sizeof(Real)};
    if (batch > 0 && p.b.batch_pitch == 0 && length == p.length) return;  // The scratch still holds it.
    parallel_for(job.threads, p.pattern.columns.count, 1 + kExactTerms * kWidestPanel / length,
                 [&](i64 begin, i64 end) {
                   for (i64 row = begin; row < end; ++row) {
                     if (row + kRowsAhead < end) prefetch_slice(p.b, batch, row + kRowsAhead, first, length);
                     Real* own = packed + row * pitch;
                     const Real* found = slice_of(variant_, p.b, batch, row, first, length, own);
                     if (found != own) std::memcpy(own, found, length * sizeof(Real));
                   }
                 });
  }

  // SpMV has a kernel of its own, since the entries' addresses would take longer than their products.
  [[nodiscard]] bool is_spmv() const {
    const sparse::Pattern& pattern = p_.pattern;
    const bool is_csr = !pattern.is_two_of_four && pattern.vector_shift == 0;
    const bool has_all_columns = pattern.columns.count == pattern.columns.whole && pattern.columns.whole <= INT32_MAX;
    return is_csr && has_all_columns && length_ == 1 && pitch_ == sizeof(Real) && is_ready<Real>(p_.a);
  }

  void spmv(i64 first_row, i64 end_row, sparse::Fault& fault) const {
    constexpr int kRows = 256;
    const Spmv<Real> product{p_.pattern, reinterpret_cast<const Real*>(p_.a.line(batch_, 0)),
                             reinterpret_cast<const Real*>(rows_), has_even_rows(p_.pattern)};
    const bool is_plain = is_ready<Real>(p_.c.to) && p_.c.to.pitch == sizeof(Real) && !p_.c.is_scaled();
    for (i64 first = first_row; first < end_row; first += kRows) {
      const auto rows = static_cast<int>(lesser<i64>(end_row - first, kRows));
      Real sums[kRows];
      if (!sparse_loops<Real>(variant_).spmv(product, first, rows, sums)) {
        for (int i = 0; i < rows; ++i) multiply(first + i, fault);  // This finds the fault.
      } else if (is_plain) {
        std::memcpy(p_.c.to.line(batch_, first), sums, rows * sizeof(Real));
      } else {
        for (int i = 0; i < rows; ++i) write_each(first + i, sums + i, fault);
      }
    }
  }

  [[gnu::noinline]] void multiply(i64 band, sparse::Fault& fault) const {
    const int rows = p_.pattern.rows_in(band);
    const bool is_exact = sparse::is_integer(p_.b.dtype);
    const int padded = round_up(length_, kWidestVector);
    alignas(64) Real sums[sparse::kLongestVector][kWidestPanel];
    i64 exact[sparse::kLongestVector][kWidestPanel];
    for (int row = 0; row < rows; ++row) {
      std::fill_n(sums[row], padded, Real{});
      if (is_exact) std::fill_n(exact[row], length_, 0);
    }
    const sparse::Span span = p_.pattern.entries_of(band, fault);
    if (const i64 later = (band + kRowsAhead) << p_.pattern.vector_shift; later < p_.pattern.rows.count)
      prefetch_slice(p_.c.to, batch_, later, first_, length_);
    for (i64 begin = span.begin; begin < span.end; begin += kExactTerms) {
      Entries entries;
      gather(band, begin, static_cast<int>(lesser<i64>(span.end - begin, kExactTerms)), entries, fault);
      for (int row = 0; row < rows; ++row) {
        sparse_loops<Real>(variant_).add_rows(entries.rows, weights_of(band, row, entries), entries.count, length_,
                                              sums[row]);
        for (int i = 0; is_exact && i < length_; ++i) exact[row][i] += static_cast<i64>(std::exchange(sums[row][i], 0));
      }
    }
    for (int inside = 0; inside < rows; ++inside) {
      const i64 row = (band << p_.pattern.vector_shift) + inside;
      if (is_exact) {
        write_each(row, exact[inside], fault);
      } else {
        write(row, sums[inside], fault);
      }
    }
    if (fault.exists()) sparse::poison_rows(p_.pattern, band, p_.c.to, batch_, {first_, first_ + length_});
  }

 private:
  // Up to kExactTerms entries of a band, less those whose columns are in another piece.
  struct Entries {
    int count;
    i64 first;
    bool are_all;  // No entry is left out. Otherwise `positions` says which are here.
    const Real* rows[kExactTerms];
    u8 positions[kExactTerms];
    Real weights[kExactTerms];
  };

  bool gather_all(const int* indices, int count, Entries& entries) const {
    const sparse::Extent& columns = p_.pattern.columns;
    if (pitch_ > UINT32_MAX || columns.whole > INT32_MAX) return false;
    const NarrowRows among{rows_, static_cast<u32>(pitch_), static_cast<u32>(columns.first),
                           static_cast<u32>(columns.count)};
    return sparse_loops<Real>(variant_).locate_rows(among, indices, count, entries.rows);
  }

  bool gather_all(const i64* indices, int count, Entries& entries) const {
    const auto first = static_cast<u64>(p_.pattern.columns.first);
    const auto columns = static_cast<u64>(p_.pattern.columns.count);
    const u8* const rows = rows_;
    const i64 pitch = pitch_;
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) {
      const u64 column = static_cast<u64>(indices[i]) - first;
      if (column >= columns) return false;
      entries.rows[i] = reinterpret_cast<const Real*>(rows + column * pitch);
    }
    return true;
  }

  void gather(i64 band, i64 first, int count, Entries& entries, sparse::Fault& fault) const {
    const sparse::Pattern& pattern = p_.pattern;
    entries.first = first;
    entries.are_all =
        !pattern.is_two_of_four &&
        (pattern.wide_indices ? gather_all(static_cast<const i64*>(pattern.indices) + first, count, entries)
                              : gather_all(static_cast<const int*>(pattern.indices) + first, count, entries));
    entries.count = entries.are_all ? count : 0;
    for (int position = 0; !entries.are_all && position < count; ++position) {
      const i64 column = pattern.column_of(band, first + position, fault);
      if (column < 0) continue;
      entries.positions[entries.count] = static_cast<u8>(position);
      entries.rows[entries.count++] = reinterpret_cast<const Real*>(rows_ + column * pitch_);
    }
  }

  const Real* weights_of(i64 band, int row, Entries& entries) const {
    const sparse::Pattern& pattern = p_.pattern;
    if (entries.are_all && pattern.vector_shift == 0 && sparse::bits_in(p_.a.dtype) >= 8)
      return slice_of(variant_, p_.a, batch_, 0, entries.first, entries.count, entries.weights);
    for (int i = 0; i < entries.count; ++i) {
      const i64 entry = entries.first + (entries.are_all ? i : entries.positions[i]);
      entries.weights[i] =
          number_at<Real>(p_.a, batch_, pattern.value_line(band, entry), pattern.value_place(entry, row)) *
          p_.block_scale(batch_, band, entry);
    }
    return entries.weights;
  }

  template <class Sum>
  [[gnu::noinline]] void write_each(i64 row, const Sum* sums, sparse::Fault& fault) const {
    for (int i = 0; i < length_; ++i) p_.c.write(batch_, row, first_ + i, {row, first_ + i}, sums[i], fault);
  }

  void write(i64 row, Real* sums, sparse::Fault& fault) const {
    const sparse::Matrices& to = p_.c.to;
    if (to.by_columns || (p_.c.is_scaled() && sizeof(Real) == sizeof(double))) return write_each(row, sums, fault);
    u8* const line = to.line(batch_, row) + first_ * bytes_of_dtype(to.dtype);
    if constexpr (sizeof(Real) == sizeof(double)) {
      std::memcpy(line, sums, length_ * sizeof(Real));
    } else {
      if (p_.c.is_scaled()) {
        for (int i = 0; i < length_; ++i) sums[i] *= p_.c.factor_at(batch_, row, first_ + i);
      }
      variant_.narrow(sums, length_, line, to.dtype);
    }
  }

  const Variant& variant_;
  const sparse::Product& p_;
  i64 batch_;
  i64 first_;
  int length_;
  const u8* rows_;
  i64 pitch_;
};

template <class Real>
void multiply_panels(const Job& job, const sparse::Product& p) {
  const i64 width = is_packed<Real>(p) ? PanelShape<Real>(job, p).width : kWidestPanel;
  for (i64 batch = 0; batch < p.batches; ++batch) {
    for (i64 first = 0; first < p.length; first += width) {
      const Panel<Real> panel(job, p, batch, first, static_cast<int>(lesser(p.length - first, width)));
      constexpr i64 kSpmvEntriesInTask = 1 << 15;
      const bool is_spmv = panel.is_spmv();
      share_bands(job, p.pattern, 1, is_spmv ? kSpmvEntriesInTask : kEntriesInTask,
                  [&](i64 begin, i64 end, sparse::Fault& fault) {
                    if (is_spmv) return panel.spmv(begin, end, fault);
                    for (i64 band = begin; band < end; ++band) panel.multiply(band, fault);
                  });
    }
  }
}

uint64_t spmm_scratch(const Job& job) {
  const sparse::Product p = sparse::Unpacker(job).spmm();
  return needs_doubles(p) ? panel_bytes<double>(job, p) : panel_bytes<float>(job, p);
}

void spmm_by_panels(const Job& job) {
  const sparse::Product p = sparse::Unpacker(job).spmm();
  (needs_doubles(p) ? multiply_panels<double> : multiply_panels<float>)(job, p);
}

}  // namespace

template <>
Kernels kernels_of<op::Spmm>() {
  return {.reference = spmm_reference, .on_variant = spmm_by_panels, .scratch = spmm_scratch};
}

}  // namespace kernlet::cpu
