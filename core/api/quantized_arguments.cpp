// The part of arguments.hpp that checks quantized tensors.
#include <bit>

#include "core/api/arguments.hpp"
#include "core/api/boundary.hpp"
#include "core/formats/formats.hpp"

namespace kernlet {
namespace {

// What the checks need of a format, so that they are compiled once.
struct Traits {
  const char* name;
  Rules rules;
  PartLayout (*layout)(const Weights&, int role);
  bool (*is_flat)(const Weights&);
};

Traits traits_of(const char* name, const kl_quantized& q) {
  Traits traits{};
  const auto take = [&]<class Format>(Format) {
    traits = {Format::kName, Format::kRules, Format::layout, Format::is_flat};
  };
  if (!with_format(q.format, take)) {
    fail(KL_UNSUPPORTED, "{}.format is {}; expected a KL_FORMAT_ value, as kl_quantized_init sets", name, q.format);
  }
  return traits;
}

void check_block_size(const char* name, const Traits& format, int32_t size) {
  const auto refuse = [&](const std::string& expected) {
    fail(KL_INVALID, "{}.block_size is {}; {} takes {}", name, size, format.name, expected);
  };
  switch (format.rules.blocks) {
    case Blocks::kFixed:
      if (size == format.rules.default_block) return;
      refuse(format.rules.default_block == kWhole ? "only whole rows"
                                                  : formatted("only {}", format.rules.default_block));
      return;
    case Blocks::kPowerOfTwo:
      if (size >= kRunLength && size <= kLargestFlatBlock && std::has_single_bit(static_cast<uint32_t>(size))) return;
      refuse(formatted("a power of two from {} to {}", kRunLength, kLargestFlatBlock));
      return;
    case Blocks::kRuns:
      if (size == kWhole || (size > 0 && size % kRunLength == 0)) return;
      refuse(formatted("a multiple of {}, or a whole row", kRunLength));
  }
}

void check_block_rows(const char* name, const Rules& rules, const kl_quantized& q) {
  const bool may_be_whole = q.block_size == kWhole || rules.default_block_rows == kWhole;
  if (q.block_rows < kWhole || (q.block_rows == kWhole && !may_be_whole)) {
    fail(KL_INVALID, "{}.block_rows is {}; expected a count, or KL_BLOCK_WHOLE if block_size is that too", name,
         q.block_rows);
  }
  const int rank = q.view.rank;
  if (q.block_rows > 1 && rank > 2 && q.view.shape[rank - 2] % q.block_rows != 0) {
    fail(KL_INVALID, "{} has shape {}, so a block of {} rows would lie in two of its matrices", name,
         shape_text(shape_of(q.view)), q.block_rows);
  }
}

void check_choices(const char* name, const Traits& format, kl_quantized& q) {
  const Rules& rules = format.rules;
  const auto refuse = [&](const char* choice) {
    fail(KL_INVALID, "{} {}, which {} does not offer", name, choice, format.name);
  };
  const uint32_t foreign = q.flags & ~uint32_t{rules.flags};
  if ((foreign & kNested) != 0) refuse("has nested scales");
  if ((foreign & kZeroPoints) != 0) refuse("has zero points");
  if ((foreign & kReordered) != 0) refuse("has reordered columns");
  if (q.block_rows != 0 && rules.default_block_rows == 0) refuse("sets block_rows");
  if (q.scale_dtype != 0 && !rules.has_scale_dtype) refuse("sets scale_dtype");

  if (q.block_size == 0) q.block_size = rules.default_block;
  if (q.block_rows == 0) q.block_rows = rules.default_block_rows;
  if (q.scale_dtype == 0 && rules.has_scale_dtype) q.scale_dtype = KL_F16;
  check_block_size(name, format, q.block_size);
  check_block_rows(name, rules, q);
  if (q.scale_dtype != 0 && !is_float_dtype(q.scale_dtype)) {
    fail(KL_INVALID, "{}.scale_dtype is {}; expected f32, f16 or bf16", name, dtype_name(q.scale_dtype));
  }
}

}  // namespace

kl_quantized lay_out_quantized(const char* name, kl_quantized q) {
  require_float(name, ".view", q.view);
  q.view = read_description(name, ".view", q.view);
  const Traits format = traits_of(name, q);
  check_choices(name, format, q);
  const Weights weights = weights_of(q);
  if (weights.columns % format.rules.column_multiple != 0) {
    fail(KL_INVALID, "{} has shape {}; {} needs rows of a multiple of {} values", name, shape_text(shape_of(q.view)),
         format.name, format.rules.column_multiple);
  }
  if (!checked_size(std::array<int64_t, 2>{weights.block_rows, weights.columns})) {
    fail(KL_INVALID, "{}.block_rows is {}, which is too large", name, q.block_rows);
  }
  for (int role = 0; role < KL_MAX_PARTS; ++role) q.parts[role].bytes = format.layout(weights, role).bytes;
  return q;
}

kl_quantized read_quantized(const char* name, const kl_quantized* given) {
  const kl_quantized stated = read_struct(name, &required(name, given), kEveryFlag);
  kl_quantized q = lay_out_quantized(name, stated);
  const Weights weights = weights_of(q);
  const Traits format = traits_of(name, q);
  for (int role = 0; role < KL_MAX_PARTS; ++role) {
    const kl_buffer& part = stated.parts[role];
    const uint64_t needed = q.parts[role].bytes;
    if (part.bytes < needed) {
      fail(KL_INVALID, "{}.{} is too small: it has {} bytes and needs {}", name, part_name(role), part.bytes, needed);
    }
    // Most likely the caller left out a flag, and the other parts would be misread.
    if (needed == 0 && part.bytes != 0 && weights.count > 0) {
      fail(KL_INVALID, "{}.{} has {} bytes, but this format with flags {:#x} has no such part", name, part_name(role),
           part.bytes, q.flags);
    }
    if (needed == 0) continue;
    if (const int alignment = format.layout(weights, role).alignment; !is_aligned(part.data, alignment)) {
      fail(KL_INVALID, "{}.{} is at {}, which is not aligned to {} bytes", name, part_name(role), part.data, alignment);
    }
  }
  return q;
}

kl_quantized as_weights(const kl_tensor& tensor) {
  auto q = sized<kl_quantized>();
  q.view = tensor;
  return q;
}

kl_quantized read_weights(const char* name, const char* view_name, const kl_quantized* given) {
  const kl_quantized w = read_struct(name, &required(name, given), kEveryFlag);
  if (w.format != KL_FORMAT_DENSE) return read_quantized(name, given);
  if (w.flags != 0 || std::ranges::any_of(w.parts, [](const kl_buffer& part) { return part.data != nullptr; })) {
    fail(KL_INVALID, "{0}.format is KL_FORMAT_DENSE, but {0} has flags or parts; kl_quantized_init sets the format",
         name);
  }
  return as_weights(read_float_tensor(view_name, &w.view));
}

kl_quantized flattened(const kl_quantized& q) {
  const Weights weights = weights_of(q);
  const bool is_flat = traits_of("q", q).is_flat(weights);
  kl_quantized flat = q;
  flat.view.rank = is_flat ? 1 : 2;
  flat.view.shape[0] = is_flat ? weights.count : weights.rows;
  flat.view.shape[1] = weights.columns;
  return flat;
}

}  // namespace kernlet
