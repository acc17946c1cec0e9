#include "core/api/arguments.hpp"
#include "core/api/boundary.hpp"
#include "core/formats/nested_scales.hpp"

namespace kernlet {
namespace {

// `codes` and `scales` are two operands here, since the scales of a nested tensor first go to a temporary, and that
// may be on the host while the codes are on the device.
void encode_values(Call& call, const kl_tensor& x, const kl_quantized& q, const kl_tensor& scales) {
  kl_quantized codes = q;
  codes.flags &= ~uint32_t{KL_QUANTIZED_NESTED};
  std::fill(std::begin(codes.parts) + KL_PART_SCALES, std::end(codes.parts), kl_buffer{});
  call.run({"quantize", {Axis{x.shape[0], cut_step(codes)}, Axis{}}, [&](const Piece& piece) {
              const Range blocks{piece[0].begin / q.block_size, divide_up<int64_t>(piece[0].end, q.block_size)};
              return Operands{{"x", Access::kRead, slice(x, piece[0])},
                              {"q", Access::kWrite, slice(codes, piece[0])},
                              {"scales", Access::kWrite, slice(scales, blocks)}};
            }});
}

// The offset is the mean of all scales, so they are summed in a pass of their own.
void nest_scales(Call& call, const kl_tensor& scales, const kl_tensor& sums, kl_quantized q) {
  const int64_t blocks = scales.shape[0];
  call.zero(sums);
  call.run({"sum_scales", {Axis{blocks}, Axis{}}, [&](const Piece& piece) {
              return Operands{{"scales", Access::kRead, slice(scales, piece[0])}, {"sums", Access::kUpdate, sums}};
            }});
  q.parts[KL_PART_CODES] = {};
  // An empty tensor still has its table and offset written.
  call.run({"nest_scales", {Axis{std::max<int64_t>(blocks, 1), nested::kGroupSize}, Axis{}}, [&](const Piece& piece) {
              const Range values{piece[0].begin * q.block_size, std::min(piece[0].end * q.block_size, q.view.shape[0])};
              return Operands{
                  {"scales", Access::kRead, slice(scales, {piece[0].begin, std::min(piece[0].end, blocks)})},
                  {"sums", Access::kRead, sums},
                  {"q", Access::kWrite, slice(q, values)}};
            }});
}

void quantize(Call& call, const kl_tensor* given_x, const kl_quantized* given_q, const kl_quantize_options* options) {
  read_struct("options", options);
  const kl_tensor shaped_x = read_float_tensor("x", given_x);
  const kl_quantized shaped_q = read_quantized("q", given_q);
  require_same_shape("x", shaped_x, "q", shaped_q.view);
  const kl_tensor x = as_vector("x", shaped_x);
  const kl_quantized q = as_vector(shaped_q);
  const Operands operands = {{"x", Access::kRead, x}, {"q", Access::kWrite, q}};
  const auto blocks = divide_up<int64_t>(x.shape[0], q.block_size);

  if ((q.flags & KL_QUANTIZED_NESTED) == 0) {
    call.begin(operands, {"quantize"});
    encode_values(call, x, q,
                  {q.parts[KL_PART_SCALES].data, q.view.device, q.view.device_id, KL_F32, 1, 0, {blocks}, {}});
    return;
  }
  call.begin(operands, {"quantize", "sum_scales", "nest_scales"});
  const kl_tensor scales = call.temporary(KL_F32, blocks);
  const kl_tensor sums = call.temporary(KL_U64, nested::kSumEntries);
  encode_values(call, x, q, scales);
  nest_scales(call, scales, sums, q);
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
