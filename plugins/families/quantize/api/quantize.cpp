#include "core/api/arguments.hpp"
#include "core/api/plans.hpp"
#include "core/formats/search/schemes.hpp"
#include "plugins/families/quantize/operations.hpp"

namespace kernlet {
namespace {

kl_tensor floats_of(const kl_quantized& q, int role) {
  const kl_buffer& part = q.parts[role];
  return {part.data, q.view.device, q.view.device_id, KL_F32, 1, 0, {static_cast<int64_t>(part.bytes / 4)}, {}};
}

// What an encoder takes besides x and q. Each is absent unless the format needs it.
struct Extras {
  kl_tensor scales = {};  // Written in place of those of q, which a later step nests.
  kl_tensor given = {};   // Read: map8's table, or the largest magnitude of a tensor with one scale.
};

// The values to encode, as a vector, and how.
struct Source : kl_tensor {
  bool is_searched = false;
  kl_tensor importance = {};
  op::Search::Options options = {};

  [[nodiscard]] const char* operation() const { return is_searched ? op::Search::kName : op::Quantize::kName; }
};

// The multiply-adds that a search takes for each value, roughly.
int64_t search_depth(const kl_quantized& q) {
  return q.format == KL_FORMAT_IQ3_XXS || q.format == KL_FORMAT_IQ3_S ? 50000 : 5000;
}

// Encodes a range of x.
void encode_values(Call& call, const Source& x, kl_quantized q, Range values, const Extras& extras) {
  using Op = op::Search;
  q.parts[KL_PART_TABLE] = {};
  if (extras.scales.dtype != 0) {
    q.flags &= ~uint32_t{KL_QUANTIZED_NESTED};
    std::fill(std::begin(q.parts) + KL_PART_SCALES, std::end(q.parts), kl_buffer{});
  }
  const auto operands = [&](const Piece& piece) {
    const Range own{values.begin + piece[0].begin, values.begin + piece[0].end};
    const Range blocks{piece[0].begin / q.block_size, divide_up<int64_t>(piece[0].end, q.block_size)};
    return Operands{{Op::kX, slice(x, own)},
                    {Op::kQ, slice_values(q, own)},
                    {Op::kScales, slice(extras.scales, blocks)},
                    {Op::kGiven, extras.given},
                    {Op::kImportance, x.importance}};
  };
  call.run({.operation = x.operation(),
            .axes = {Axis{.length = values.length(), .step = cut_step_in_values(q), .origin = values.begin}},
            .operands = operands,
            .options = &x.options,
            .depth = x.is_searched ? search_depth(q) : 0});
}

void sum_scales(Call& call, const kl_tensor& scales, const kl_tensor& sums) {
  using Op = op::SumScales;
  call.run({Op::kName, {Axis{scales.shape[0]}}, [&](const Piece& piece) {
              return Operands{{Op::kScales, slice(scales, piece[0])}, {Op::kSums, sums}};
            }});
}

// An empty tensor still has its table and offset written, so this step is never empty.
void nest_scales(Call& call, const kl_tensor& scales, const kl_tensor& sums, kl_quantized q) {
  using Op = op::NestScales;
  const int64_t blocks = scales.shape[0];
  q.parts[KL_PART_CODES] = {};
  const auto operands = [&](const Piece& piece) {
    const Range values{piece[0].begin * q.block_size, std::min(piece[0].end * q.block_size, q.view.shape[0])};
    return Operands{{Op::kScales, slice(scales, {piece[0].begin, std::min(piece[0].end, blocks)})},
                    {Op::kSums, sums},
                    {Op::kQ, slice(q, values)}};
  };
  call.run({Op::kName, {Axis{std::max<int64_t>(blocks, 1), nested::kGroupSize}}, operands});
}

// No scale can be nested before the mean of all is known. If they do not all fit the temporary, the second pass
// computes each batch again.
void quantize_nested(Call& call, const Source& x, const kl_quantized& q) {
  constexpr auto kSumsBytes = round_up<int64_t>(nested::kSumEntries * sizeof(u64), kAlignment);
  const int64_t count = x.shape[0];
  const auto blocks = divide_up<int64_t>(count, q.block_size);
  const Axis axis{std::max<int64_t>(blocks, 1), nested::kGroupSize};
  const Call::Temporary temporary =
      call.temporary(axis, [](const Piece& piece) { return kSumsBytes + 4 * piece[0].length(); });
  const kl_tensor sums = temporary.vector(0, KL_U64, nested::kSumEntries);
  const bool holds_all = temporary.length == axis.length;
  call.expect_work((holds_all ? 1 : 2) * count + blocks + axis.length);

  const auto for_each_batch = [&](const auto& visit) {
    for (int64_t first = 0; first < axis.length; first += temporary.length) {
      const int64_t end = std::min(first + temporary.length, blocks);
      visit(Range{first * q.block_size, std::min(end * q.block_size, count)},
            temporary.vector(kSumsBytes, KL_F32, end - first));
    }
  };
  call.zero(sums);
  for_each_batch([&](Range values, const kl_tensor& scales) {
    encode_values(call, x, q, values, {.scales = scales});
    sum_scales(call, scales, sums);
  });
  for_each_batch([&](Range values, const kl_tensor& scales) {
    if (!holds_all) encode_values(call, x, q, values, {.scales = scales});
    nest_scales(call, scales, sums, slice(q, values));
  });
}

void quantize_with_table(Call& call, const Source& x, const kl_quantized& q, const kl_tensor& table) {
  const kl_tensor own_table = floats_of(q, KL_PART_TABLE);
  call.expect_work(1 + x.shape[0]);
  using Op = op::SetTable;
  call.run({Op::kName, {}, [&](const Piece&) { return Operands{{Op::kGiven, table}, {Op::kTable, own_table}}; }});
  encode_values(call, x, q, {0, x.shape[0]}, {.given = own_table});
}

// A scale depends on the largest magnitude in the whole tensor, or in each block_rows of it.
void quantize_by_largest(Call& call, const Source& x, const kl_quantized& q) {
  const kl_tensor largest = call.temporary({}, [](const Piece&) { return kAlignment; }).vector(0, KL_F32, 1);
  const int64_t count = x.shape[0];
  const int64_t together = q.block_rows == KL_BLOCK_WHOLE ? count : cut_step_in_values(q);
  call.expect_work(2 * count);
  for (int64_t first = 0; first < count; first += together) {
    const Range values{first, std::min(first + together, count)};
    call.zero(largest);
    using Op = op::FindLargest;
    call.run({Op::kName, {Axis{values.length(), kRunLength}}, [&](const Piece& piece) {
                return Operands{{Op::kX, slice(slice(x, values), piece[0])}, {Op::kLargest, largest}};
              }});
    encode_values(call, x, q, values, {.given = largest});
  }
}

Encoder encoder_of(const kl_quantized& q) {
  Encoder encoder = Encoder::kNone;
  const char* name = "";
  with_format(q.format, [&]<class Format>(Format) {
    encoder = Format::kEncoder;
    name = Format::kName;
  });
  if (encoder == Encoder::kNone) fail(KL_UNSUPPORTED, "{} can be decoded, but has no encoder", name);
  if ((q.flags & KL_QUANTIZED_REORDERED) != 0) {
    fail(KL_UNSUPPORTED, "q.flags has KL_QUANTIZED_REORDERED, which can be decoded but not encoded");
  }
  return encoder;
}

Source read_source(const kl_tensor& x, const kl_quantized& q, const kl_quantize_options& options) {
  const bool has_importance = options.importance.dtype != 0 || options.importance.data != nullptr;
  const bool is_asked = has_importance || (options.flags & KL_QUANTIZE_SEARCH) != 0;
  const bool is_searched = encoder_of(q) == Encoder::kSearch || (is_asked && search::is_searched(q.format));
  const int64_t columns = x.rank > 0 ? x.shape[x.rank - 1] : 1;
  if (is_searched && columns > search::kLongestRow && q.scale_dtype != 0)
    fail(KL_UNSUPPORTED, "x has rows of {}, and the search takes at most {}", columns, search::kLongestRow);
  Source source{as_vector("x", x), is_searched};
  if (!has_importance) return source;
  const kl_tensor importance = read_tensor("options.importance", &options.importance);
  const bool is_by_matrix =
      x.rank > 2 && importance.rank == x.rank - 1 && std::equal(x.shape, x.shape + x.rank - 2, importance.shape);
  if (importance.dtype != KL_F32 || (importance.rank != 1 && !is_by_matrix) ||
      importance.shape[importance.rank - 1] != columns) {
    fail(KL_INVALID, "options.importance is {} of shape {}; expected f32 of shape [{}], or such a row for each matrix",
         dtype_name(importance.dtype), shape_text(shape_of(importance)), columns);
  }
  if (!is_searched) return source;
  source.importance = as_vector("options.importance", importance);
  source.options = {columns, is_by_matrix ? x.shape[x.rank - 2] * columns : source.shape[0]};
  return source;
}

kl_tensor read_table(const kl_tensor& given, const kl_quantized& q) {
  if (given.dtype == 0 && given.data == nullptr) return {};
  if (q.format != KL_FORMAT_MAP8) fail(KL_INVALID, "options.table is given, but only map8 takes a table");
  const kl_tensor table = read_tensor("options.table", &given);
  if (table.dtype != KL_F32 || table.rank != 1 || table.shape[0] != Map8::kTableSize) {
    fail(KL_INVALID, "options.table is {} of shape {}; expected f32 of shape [256]", dtype_name(table.dtype),
         shape_text(shape_of(table)));
  }
  return as_vector("options.table", table);
}

void quantize(Call& call, const kl_tensor* given_x, const kl_quantized* given_q, const kl_quantize_options* options) {
  const kl_quantize_options chosen = read_struct("options", options, KL_QUANTIZE_SEARCH);
  const kl_tensor shaped_x = read_float_tensor("x", given_x);
  const kl_quantized shaped_q = read_quantized("q", given_q);
  require_same_shape("x", shaped_x, "q", shaped_q.view);
  const Source x = read_source(shaped_x, shaped_q, chosen);
  const kl_quantized q = flattened(shaped_q);
  const kl_tensor table = read_table(chosen.table, q);
  const Operands operands = {{op::Quantize::kX, x},
                             {op::Quantize::kQ, q},
                             {op::SetTable::kGiven, table},
                             {op::Search::kImportance, x.importance}};

  if ((q.flags & KL_QUANTIZED_NESTED) != 0) {
    call.begin(operands, {x.operation(), op::SumScales::kName, op::NestScales::kName});
    quantize_nested(call, x, q);
  } else if (q.format == KL_FORMAT_MAP8) {
    call.begin(operands, {x.operation(), op::SetTable::kName});
    quantize_with_table(call, x, q, table);
  } else if (q.block_rows == KL_BLOCK_WHOLE || q.format == KL_FORMAT_NVFP4) {
    call.begin(operands, {x.operation(), op::FindLargest::kName});
    quantize_by_largest(call, x, q);
  } else {
    call.begin(operands, {x.operation()});
    encode_values(call, x, q, {0, x.shape[0]}, {});
  }
}

}  // namespace
}  // namespace kernlet

using namespace kernlet;

kl_status kl_quantize(kl_context* context, const kl_tensor* x, const kl_quantized* q,
                      const kl_quantize_options* options, const kl_call* call) {
  return run_operation(__func__, context, call, [&](Call& current) { quantize(current, x, q, options); });
}

kl_status kl_quantize_scratch(kl_context* context, const kl_tensor* x, const kl_quantized* q,
                              const kl_quantize_options* options, uint64_t* bytes) {
  return measure_operation(__func__, context, bytes, [&](Call& current) { quantize(current, x, q, options); });
}

kl_status kl_quantize_plan(kl_context* context, const kl_tensor* x, const kl_quantized* q,
                           const kl_quantize_options* options, const kl_plan_options* plan_options, kl_plan** plan) {
  static constexpr TensorField kInOptions[] = {KL_TENSOR_FIELD(kl_quantize_options, table),
                                               KL_TENSOR_FIELD(kl_quantize_options, importance)};
  return plan_operation({__func__, context, plan_options, plan}, &quantize, argument("x", x), argument("q", q),
                        growable("options", options, kInOptions));
}
