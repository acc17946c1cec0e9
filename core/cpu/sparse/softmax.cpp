// The plain reference for the softmax of sparse rows. It works in double.
#include <algorithm>
#include <cmath>

#include "core/cpu/sparse/bands.hpp"

namespace kernlet::cpu {
namespace {

using sparse::Softmax;

void store(const Softmax& s, i64 batch, i64 entry, int inside, double value) {
  u8* line = s.y.line(batch, entry);
  const double code = std::isnan(value) ? 0 : std::nearbyint(std::clamp<double>(value, 0, s.top()));
  if (s.y.dtype == KL_U8) {
    line[inside] = static_cast<u8>(code);
  } else if (s.y.dtype == KL_U16) {
    reinterpret_cast<u16*>(line)[inside] = static_cast<u16>(code);
  } else {
    store_float(line, s.y.dtype, inside, static_cast<float>(value));
  }
}

void normalize_row(const Softmax& s, i64 batch, i64 band, int inside, sparse::Fault& fault) {
  const i64 row = band * s.pattern.vector_length() + inside;
  const sparse::Span span = s.pattern.vectors_of(band, fault);
  // `visit` gets the score and the factor of each entry that takes part.
  const auto for_each_score = [&](const auto& visit) {
    for (i64 entry = span.begin; entry < span.end && row < s.pattern.rows.count; ++entry) {
      const i64 column = s.pattern.column_of(band, entry, fault);
      if (column < 0 || (s.mask.dtype != 0 && s.mask.line(batch, entry)[inside] == 0)) continue;
      const u8* line = s.x.line(batch, entry);
      const float x = s.x.dtype == KL_I32 ? static_cast<float>(reinterpret_cast<const int32_t*>(line)[inside])
                                          : load_float(line, s.x.dtype, inside);
      const float score = s.scale * s.x_scales.at(batch, row) * x;
      if (x != -HUGE_VAL && score != -HUGE_VAL) visit(entry, score, s.factors.at(batch, column));
    }
  };
  double largest = -HUGE_VAL;
  for_each_score([&](i64, double score, double) { largest = std::max(largest, score); });
  double sum = 0;
  double peak = 0;
  for_each_score([&](i64, double score, double factor) {
    sum += std::exp(score - largest) + (Softmax::accepts_factor(static_cast<float>(factor)) ? 0 : NAN);
    peak = std::max(peak, std::exp(score - largest) * factor);
  });

  double gain = 1 / sum;
  if (s.y_scales.values != nullptr) {
    gain = std::isnan(sum) || peak < Softmax::kLeastPeak ? 0 : s.top() / peak;
    const double scale = std::isnan(sum) ? sum : gain == 0 ? 0 : 1 / (gain * sum);
    if (row < s.pattern.rows.count)
      s.y_scales.values[batch * s.y_scales.batch_stride + row] = static_cast<float>(scale);
  }
  for (i64 entry = span.begin; entry < span.end; ++entry) store(s, batch, entry, inside, 0);
  if (gain == 0) return;
  for_each_score([&](i64 entry, double score, double factor) {
    store(s, batch, entry, inside, std::exp(score - largest) * factor * gain);
  });
}

void sparse_softmax_reference(const Job& job) {
  const Softmax s = sparse::Unpacker(job).softmax();
  for_each_band(job, s.pattern, s.batches, [&](i64 batch, i64 band, sparse::Fault& fault) {
    for (int inside = 0; inside < s.pattern.vector_length(); ++inside) normalize_row(s, batch, band, inside, fault);
    if (fault.exists()) sparse::poison_softmax(s, band, batch);
  });
}

}  // namespace

template <>
Kernels kernels_of<op::SparseSoftmax>() {
  return {.reference = sparse_softmax_reference};
}

// The core runs attention as SDDMM, softmax and SpMM.
template <>
Kernels kernels_of<op::SparseAttention>() {
  return {};
}

}  // namespace kernlet::cpu
