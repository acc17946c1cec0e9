#include "core/api/arguments.hpp"
#include "core/api/boundary.hpp"
#include "core/formats/nested_scales.hpp"

namespace kernlet {
namespace {

// Encodes a range of x. The scales are an operand of their own, since those of a nested tensor go to a temporary.
void encode_values(Call& call, const kl_tensor& x, const kl_quantized& q, Range values, const kl_tensor& scales) {
  kl_quantized codes = q;
  codes.flags &= ~uint32_t{KL_QUANTIZED_NESTED};
  std::fill(std::begin(codes.parts) + KL_PART_SCALES, std::end(codes.parts), kl_buffer{});
  const auto operands = [&](const Piece& piece) {
    const Range own{values.begin + piece[0].begin, values.begin + piece[0].end};
    const Range blocks{piece[0].begin / q.block_size, divide_up<int64_t>(piece[0].end, q.block_size)};
    return Operands{{"x", Access::kRead, slice(x, own)},
                    {"q", Access::kWrite, slice(codes, own)},
                    {"scales", Access::kWrite, slice(scales, blocks)}};
  };
  call.run({"quantize", {Axis{values.length(), cut_step(codes)}, Axis{}}, operands, values.begin});
}

void sum_scales(Call& call, const kl_tensor& scales, const kl_tensor& sums) {
  call.run({"sum_scales", {Axis{scales.shape[0]}, Axis{}}, [&](const Piece& piece) {
              return Operands{{"scales", Access::kRead, slice(scales, piece[0])}, {"sums", Access::kUpdate, sums}};
            }});
}

// An empty tensor still has its table and offset written, so this step is never empty.
void nest_scales(Call& call, const kl_tensor& scales, const kl_tensor& sums, kl_quantized q) {
  const int64_t blocks = scales.shape[0];
  q.parts[KL_PART_CODES] = {};
  const auto operands = [&](const Piece& piece) {
    const Range values{piece[0].begin * q.block_size, std::min(piece[0].end * q.block_size, q.view.shape[0])};
    return Operands{{"scales", Access::kRead, slice(scales, {piece[0].begin, std::min(piece[0].end, blocks)})},
                    {"sums", Access::kRead, sums},
                    {"q", Access::kWrite, slice(q, values)}};
  };
  call.run({"nest_scales", {Axis{std::max<int64_t>(blocks, 1), nested::kGroupSize}, Axis{}}, operands});
}

// No scale can be nested before the mean of all is known. If they do not all fit the temporary, the second pass
// computes each batch again.
void quantize_nested(Call& call, const kl_tensor& x, const kl_quantized& q) {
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
    encode_values(call, x, q, values, scales);
    sum_scales(call, scales, sums);
  });
  for_each_batch([&](Range values, const kl_tensor& scales) {
    if (!holds_all) encode_values(call, x, q, values, scales);
    nest_scales(call, scales, sums, slice(q, values));
  });
}

void quantize(Call& call, const kl_tensor* given_x, const kl_quantized* given_q, const kl_quantize_options* options) {
  read_struct("options", options);
  const kl_tensor shaped_x = read_float_tensor("x", given_x);
  const kl_quantized shaped_q = read_quantized("q", given_q);
  require_same_shape("x", shaped_x, "q", shaped_q.view);
  const kl_tensor x = as_vector("x", shaped_x);
  const kl_quantized q = as_vector(shaped_q);
  const Operands operands = {{"x", Access::kRead, x}, {"q", Access::kWrite, q}};

  if ((q.flags & KL_QUANTIZED_NESTED) != 0) {
    call.begin(operands, {"quantize", "sum_scales", "nest_scales"});
    quantize_nested(call, x, q);
    return;
  }
  call.begin(operands, {"quantize"});
  const auto blocks = divide_up<int64_t>(x.shape[0], q.block_size);
  encode_values(call, x, q, {0, x.shape[0]},
                {q.parts[KL_PART_SCALES].data, q.view.device, q.view.device_id, KL_F32, 1, 0, {blocks}, {}});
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
