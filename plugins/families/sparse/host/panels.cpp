#include "plugins/families/sparse/host/panels.hpp"

namespace kernlet::plugin {
namespace {

template <class T>
T* shifted(T* data, i64 bytes) {
  return data == nullptr ? nullptr : reinterpret_cast<T*>(const_cast<u8*>(reinterpret_cast<const u8*>(data)) + bytes);
}

void shift(sparse::Matrices& matrices, i64 batch, i64 row, i64 column) {
  if (matrices.by_columns) std::swap(row, column);
  matrices.data = shifted(
      matrices.data, batch * matrices.batch_pitch + row * matrices.pitch + sparse::bytes_for(matrices.dtype, column));
}

void shift(sparse::Scales& scales, i64 batch, i64 index) {
  scales.values = shifted(scales.values, (batch * scales.batch_stride + index) * i64{sizeof(float)});
}

void narrow(sparse::Extent& extent, Span to) { extent = {extent.first + to.begin, to.end - to.begin, extent.whole}; }

}  // namespace

SparseProblem SparseProblem::part(Span batches, Span rows, Span columns) const {
  sparse::Product p = whole;
  sparse::Pattern& pattern = p.pattern;
  p.batches = batches.end - batches.begin;
  narrow(pattern.rows, rows);
  pattern.offsets = shifted(pattern.offsets, (rows.begin >> pattern.vector_shift) * (pattern.wide_offsets ? 8 : 4));
  if (pattern.is_two_of_four) {
    pattern.indices = shifted(pattern.indices,
                              4 * sparse::two_of_four::word_of(rows.begin, 0, sparse::two_of_four::slots_for(depth())));
  }
  shift(p.a, batches.begin, is_sampled || pattern.is_two_of_four ? rows.begin : 0, 0);
  p.block_scales = shifted(
      p.block_scales, (batches.begin * p.block_scales_stride + rows.begin * sparse::two_of_four::scales_for(depth())) *
                          i64{sizeof(float)});
  shift(p.c.row_scales, batches.begin, rows.begin);
  shift(p.c.column_scales, batches.begin, columns.begin);
  p.c.first_position += batches.begin * p.c.batch_positions;
  if (is_sampled) {
    narrow(pattern.columns, columns);
    shift(p.b, batches.begin, columns.begin, 0);
    shift(p.c.to, batches.begin, 0, 0);
  } else {
    p.length = columns.end - columns.begin;
    shift(p.b, batches.begin, 0, columns.begin);
    shift(p.c.to, batches.begin, rows.begin, columns.begin);
    p.c.first_position += rows.begin * p.c.line_positions + columns.begin;
  }
  return {p, is_sampled};
}

int arranged_type(int dtype) {
  return sparse::bits_in(dtype) == 4 ? sparse::integer_type(8, sparse::is_signed(dtype)) : dtype;
}

i64 arranged_pitch(int dtype, i64 length) {
  return round_up<i64>(sparse::bytes_for(arranged_type(dtype), length), kernels::kChunkBytes);
}

bool is_arranged(const sparse::Matrices& matrices, bool by_columns, i64 length) {
  constexpr i64 kChunk = kernels::kChunkBytes;
  return matrices.by_columns == by_columns && is_aligned(matrices.data, kChunk) && matrices.pitch % kChunk == 0 &&
         matrices.pitch <= INT32_MAX && length * sparse::bits_in(matrices.dtype) % (8 * kChunk) == 0;
}

sparse::Matrices arrange(Backend& backend, const Job& job, uint32_t kernel, const sparse::Matrices& from,
                         bool by_columns, i64 batches, i64 lines, i64 length, u8* to) {
  if (from.batch_pitch == 0) batches = 1;
  kernels::ArrangeArguments a{.from = from,
                              .to = to,
                              .pitch = arranged_pitch(from.dtype, length),
                              .lines = lines,
                              .length = length,
                              .blocks_along = 0,
                              .blocks_across = 0};
  a.from.by_columns = from.by_columns != by_columns;
  a.blocks_along = static_cast<u32>(divide_up<i64>(a.pitch, kernels::ArrangeArguments::kSide));
  a.blocks_across = static_cast<u32>(divide_up<i64>(lines, a.block_lines()));
  if (const i64 blocks = batches * a.blocks_along * a.blocks_across; blocks > 0)
    backend.launch(kernel, blocks, &a, job.stream(), {.use_pdl = true});
  return {to, a.pitch, batches > 1 ? lines * a.pitch : 0, arranged_type(from.dtype), by_columns};
}

int expanded_type(const sparse::Product& product) {
  return sparse::is_integer(product.b.dtype) ? arranged_type(product.a.dtype) : product.b.dtype;
}

sparse::Matrices expand(Backend& backend, const Job& job, uint32_t kernel, const sparse::Product& product, u8* to,
                        u8* marks) {
  const int dtype = expanded_type(product);
  const kernels::ExpandArguments a{product, to, arranged_pitch(dtype, product.pattern.columns.count), marks,
                                   job.report()};
  backend.launch(kernel, product.pattern.bands(), &a, job.stream(), {.use_pdl = true});
  return {to, a.pitch, 0, dtype, false};
}

sparse::Matrices widen(Backend& backend, const Job& job, uint32_t kernel, const sparse::Product& product, u8* to) {
  const i64 pitch = arranged_pitch(product.b.dtype, sparse::two_of_four::slots_for(product.pattern.columns.whole));
  const kernels::ExpandArguments a{product, to, pitch, nullptr, nullptr};
  const i64 chunks = product.pattern.rows.count * pitch / kernels::kChunkBytes;
  backend.launch(kernel, divide_up<i64>(chunks, backend.kernel(kernel).threads), &a, job.stream(), {.use_pdl = true});
  return {to, pitch, 0, product.b.dtype, false};
}

}  // namespace kernlet::plugin
