#include "plugins/families/compress/api/arrays.hpp"

namespace kernlet {
namespace {

using namespace compressed;

// The values of a stream that one output takes.
struct Wanted {
  int64_t first;
  bool is_range;
};

// A stream that the host can read. Its header and index are checked first, and only the parts wanted need travel.
class HostStream {
 public:
  HostStream(const ArrayAndStream& array, const Wanted& wanted)
      : packed_(array.packed), header_(read_header(array.packed_name.c_str(), packed_.data, array.capacity())) {
    if (!header_.holds(array.values.dtype, wanted.first, array.count(), wanted.is_range ? -1 : array.count())) {
      fail(KL_INVALID, "{} is for {} values of {}{}, but {} holds {} of {}", array.name, array.count(),
           dtype_name(array.values.dtype), wanted.is_range ? formatted(" from index {} on", wanted.first) : "",
           array.packed_name, header_.count(), dtype_name(header_.dtype()));
    }
    if (array.count() == 0) return;
    const u64 all_chunks = header_.stream_bytes - header_.chunks_start();
    for (int64_t chunk = wanted.first / kChunkLength; chunk * kChunkLength < wanted.first + array.count(); ++chunk) {
      const u64 end = start_of(chunk + 1);
      if (!is_chunk_span(start_of(chunk), end, kChunkLength, header_.dtype()) || end > all_chunks) {
        fail(KL_BAD_DATA, "{} is damaged where its index points to element {}", array.packed_name,
             std::max<int64_t>(chunk * kChunkLength, wanted.first));
      }
      largest_chunk_ = std::max(largest_chunk_, static_cast<int64_t>(end - start_of(chunk)));
    }
  }

  // The header, the entries of the index that bound the values' chunks, and those chunks.
  [[nodiscard]] Operands parts_for(Range values, bool is_only_piece) const {
    const int64_t first = values.begin / kChunkLength;
    const int64_t end = chunk_count(values.end);
    const auto entry_at = [&](int64_t entry) { return header_.bytes() + entry * kIndexEntryBytes; };
    const auto chunk_at = [&](int64_t chunk) { return static_cast<int64_t>(header_.chunks_start() + start_of(chunk)); };
    using Op = op::Decompress;
    Operand index(Op::kIndex, slice(packed_, {entry_at(std::max<int64_t>(first - 1, 0)), entry_at(end)}));
    Operand chunks(Op::kChunks, slice(packed_, {chunk_at(first), chunk_at(end)}));
    if (!is_only_piece) {
      index.most_bytes = (end - first + 1) * kIndexEntryBytes;
      chunks.most_bytes = (end - first) * largest_chunk_;
    }
    return {{Op::kStream.named("the header"), slice(packed_, {0, header_.bytes()})}, index, chunks};
  }

 private:
  [[nodiscard]] u64 start_of(int64_t chunk) const {
    u64 start = 0;
    if (chunk > 0)
      std::memcpy(&start, advance(packed_.data, header_.bytes() + (chunk - 1) * kIndexEntryBytes), sizeof(start));
    return start;
  }

  kl_tensor packed_;
  Header header_;
  int64_t largest_chunk_ = 0;
};

void decode(Call& call, const ArrayAndStream& array, const Wanted& wanted, const std::optional<HostStream>& on_host,
            int64_t earlier_values) {
  if (on_host && array.count() == 0) return;
  using Op = op::Decompress;
  const Op::Options options{
      .view = array.view, .capacity = array.capacity(), .earlier_values = earlier_values, .is_range = wanted.is_range};
  const auto operands = [&](const Piece& piece) {
    const Range own{piece[0].begin, std::min(piece[0].end, array.count())};
    Operands result =
        on_host ? on_host->parts_for({wanted.first + own.begin, wanted.first + own.end}, own.length() == array.count())
                : Operands{{Op::kStream, array.packed}};
    result.emplace_back(Op::kY, slice(array.values, own));
    return result;
  };
  // The device checks a stream's header even if no value is wanted, so this step is never empty.
  call.run({.operation = Op::kName,
            .axes = {Axis{.length = std::max<int64_t>(array.count(), 1), .step = kChunkLength, .origin = wanted.first}},
            .operands = operands,
            .options = &options});
}

const int64_t* starts_in(const kl_decompress_options* options) { return read_struct("options", options).starts; }

void decompress(Call& call, int64_t count, const kl_tensor* packed, const kl_tensor* y, const int64_t* starts) {
  const std::vector<ArrayAndStream> arrays = read_arrays(count, "y", y, packed);
  const auto wanted = [&](int64_t i) { return Wanted{starts != nullptr ? starts[i] : 0, starts != nullptr}; };
  Operands operands;
  int64_t work = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (wanted(i).first < 0 || wanted(i).first > kLargestSize) {
      fail(KL_INVALID, "options.starts[{}] is {}, which is negative or too large", i, wanted(i).first);
    }
    operands.emplace_back(arrays[i].packed_name.c_str(), Access::kRead, arrays[i].packed);
    operands.emplace_back(arrays[i].name.c_str(), Access::kWrite, arrays[i].values);
    work += arrays[i].count();
  }
  call.begin(operands, {op::Decompress::kName});
  call.expect_work(work);

  std::vector<std::optional<HostStream>> on_host(count);
  for (int64_t i = 0; i < count; ++i) {
    if (arrays[i].packed.device == KL_CPU && call.may_read_operands()) on_host[i].emplace(arrays[i], wanted(i));
  }
  for (int64_t i = 0, earlier_values = 0; i < count; earlier_values += arrays[i++].count()) {
    decode(call, arrays[i], wanted(i), on_host[i], earlier_values);
  }
}

}  // namespace
}  // namespace kernlet

using namespace kernlet;

kl_status kl_decompress(kl_context* context, int64_t count, const kl_tensor* packed, const kl_tensor* y,
                        const kl_decompress_options* options, const kl_call* call) {
  return run_operation(__func__, context, call,
                       [&](Call& current) { decompress(current, count, packed, y, starts_in(options)); });
}

kl_status kl_decompress_scratch(kl_context* context, int64_t count, const kl_tensor* packed, const kl_tensor* y,
                                const kl_decompress_options* options, uint64_t* bytes) {
  return measure_operation(__func__, context, bytes,
                           [&](Call& current) { decompress(current, count, packed, y, starts_in(options)); });
}

kl_status kl_decompress_plan(kl_context* context, int64_t count, const kl_tensor* packed, const kl_tensor* y,
                             const kl_decompress_options* options, const kl_plan_options* plan_options,
                             kl_plan** plan) {
  const int64_t* starts = nullptr;
  const kl_status status = guarded(__func__, [&] {
    required("plan", plan) = nullptr;
    starts = starts_in(options);
  });
  if (status != KL_OK) return status;
  return plan_operation(
      {__func__, context, plan_options, plan},
      [count](Call& call, const auto*... kept) { decompress(call, count, kept...); }, argument("packed", packed, count),
      argument("y", y, count), argument("options.starts", starts, count));
}
