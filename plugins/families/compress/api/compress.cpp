#include <cmath>

#include "core/api/arguments.hpp"
#include "core/formats/compressed/quantizer.hpp"
#include "core/formats/compressed/summary.hpp"
#include "plugins/families/compress/api/arrays.hpp"

namespace kernlet {
namespace {

using namespace compressed;
using StreamOptions = op::OnStream::Options;

static_assert(sizeof(Summary) == KL_SUMMARY_LENGTH * sizeof(u64));
constexpr TensorField kInCompressOptions[] = {KL_TENSOR_FIELD(kl_compress_options, summary)};
constexpr uint32_t kRelative = KL_COMPRESS_OF_RANGE | KL_COMPRESS_OF_RMS;

struct Request {
  StreamOptions options;
  bool is_relative;
  kl_tensor summary;  // The caller's, or absent.
};

Request read_request(const kl_compress_options* given) {
  const kl_compress_options own = read_struct("options", given, kRelative | KL_COMPRESS_FILL);
  if ((own.flags & kRelative) == kRelative) {
    fail(KL_INVALID, "options.flags has both KL_COMPRESS_OF_RANGE and KL_COMPRESS_OF_RMS; choose one");
  }
  if (!std::isfinite(own.bound) || own.bound < 0) {
    fail(KL_INVALID, "options.bound is {}; expected a finite number that is not negative", own.bound);
  }
  const bool has_fill = (own.flags & KL_COMPRESS_FILL) != 0;
  if (!has_fill && own.fill != 0)
    fail(KL_INVALID, "options.fill is {}, but options.flags lacks KL_COMPRESS_FILL", own.fill);

  Request request{{}, (own.flags & kRelative) != 0, {}};
  request.options.of_rms = (own.flags & KL_COMPRESS_OF_RMS) != 0;
  request.options.bound = std::abs(own.bound);
  request.options.fill = has_fill ? own.fill : no_fill();
  if (own.summary.dtype != 0 || own.summary.data != nullptr) {
    if (!request.is_relative)
      fail(KL_INVALID, "options.summary is given, but options.flags asks for no relative bound");
    request.summary = read_exact_vector("options.summary", &own.summary, KL_U64, KL_SUMMARY_LENGTH);
  }
  return request;
}

Header header_of(const kl_tensor& view) { return header_for(view.dtype, view.rank, view.shape); }

void run_once(Call& call, const char* operation, const StreamOptions& options, const Operands& operands) {
  call.run(
      {.operation = operation, .axes = {}, .operands = [&](const Piece&) { return operands; }, .options = &options});
}

void add_to_summary(Call& call, const kl_tensor& x, const kl_tensor& summary, const StreamOptions& options) {
  const auto operands = [&](const Piece& piece) {
    return Operands{{op::Summarize::kX, slice(x, piece[0])}, {op::Summarize::kSummary, summary}};
  };
  call.run({.operation = op::Summarize::kName,
            .axes = {Axis{x.shape[0], kTileLength}},
            .operands = operands,
            .options = &options});
}

// What the steps hand on to each other.
struct State {
  static constexpr int64_t kBytes = sizeof(Summary) + 2 * sizeof(u64);

  State(const Call::Temporary& memory, const Request& request)
      : summary(request.summary.dtype != 0 ? request.summary : memory.vector(0, KL_U64, KL_SUMMARY_LENGTH)),
        bound(request.is_relative ? memory.vector(sizeof(Summary), KL_F64, 1) : kl_tensor{}),
        chunk_bytes(memory.vector(sizeof(Summary) + sizeof(u64), KL_U64, 1)) {}

  kl_tensor summary;
  kl_tensor bound;  // Absent if the options hold it.
  kl_tensor chunk_bytes;
};

// Absent unless the buffer has room for all of that part.
kl_tensor part_of(const kl_tensor& packed, Range bytes) {
  return bytes.end <= packed.shape[0] ? slice(packed, bytes) : kl_tensor{};
}

void write_chunks(Call& call, const ArrayAndStream& array, const State& state, StreamOptions options) {
  using Op = op::Compress;
  const Header header = header_of(array.view);
  const kl_tensor index = part_of(array.packed, {header.bytes(), header.chunks_start()});
  const kl_tensor chunks =
      slice(array.packed, {std::min<int64_t>(header.chunks_start(), array.capacity()), array.capacity()});
  // For a stream on the host, each piece's chunks are written on the device, and only the bytes used are fetched.
  const bool collects = call.is_staged() && chunks.device == KL_CPU;
  options.has_own_chunks = collects;

  const auto operands = [&](const Piece& piece) {
    const Range entries{piece[0].begin / kChunkLength * kIndexEntryBytes, chunk_count(piece[0].end) * kIndexEntryBytes};
    const kl_tensor room = host_tensor(nullptr, KL_U8, {most_chunk_bytes(piece[0].length(), header.dtype())});
    return Operands{{Op::kX, slice(array.values, piece[0])},
                    {Op::kBound, state.bound},
                    {Op::kChunkBytes, state.chunk_bytes},
                    {Op::kIndex, slice(index, entries)},
                    {collects ? Op::kChunks.with(Access::kCollect) : Op::kChunks, collects ? room : chunks}};
  };
  Step step{
      .operation = Op::kName, .axes = {Axis{array.count(), kChunkLength}}, .operands = operands, .options = &options};
  int64_t collected = 0;
  if (collects) {
    step.collect = [&](const Operands& on_device) {
      int64_t total = 0;
      call.copy(operand_in(on_device, Op::kChunkBytes).buffer(0), {&total, sizeof(total)});
      const Region written = operand_in(on_device, Op::kChunks).buffer(0);
      const int64_t bytes = total - collected;
      if (bytes < 0 || bytes > written.bytes()) fail(KL_INTERNAL, "the backend claims {} bytes of chunks", bytes);
      if (total <= chunks.shape[0]) call.copy({written.data, bytes}, {advance(chunks.data, collected), bytes});
      collected = total;
    };
  }
  call.run(step);
}

void compress(Call& call, int64_t count, const kl_tensor* x, const kl_tensor* packed, const kl_tensor* given_sizes,
              const kl_compress_options* given_options) {
  const Request request = read_request(given_options);
  const std::vector<ArrayAndStream> arrays = read_arrays(count, "x", x, packed);
  if (count == 0) return;
  const kl_tensor sizes = read_exact_vector("sizes", given_sizes, KL_I64, count);
  const bool summarizes = request.is_relative && request.summary.dtype == 0;
  Operands operands = {{"sizes", Access::kWrite, sizes}, {"options.summary", Access::kRead, request.summary}};
  int64_t work = 0;
  for (const ArrayAndStream& array : arrays) {
    operands.emplace_back(array.name.c_str(), Access::kRead, array.values);
    operands.emplace_back(array.packed_name.c_str(), Access::kWrite, array.packed);
    work += array.count() * (summarizes ? 2 : 1) + (request.is_relative ? 2 : 1);
  }
  call.begin(operands, {op::Compress::kName, op::Summarize::kName, op::FindBound::kName, op::FinishStream::kName});
  call.expect_work(work);

  const State state(call.temporary({}, [](const Piece&) { return State::kBytes; }), request);
  for (int64_t i = 0; i < count; ++i) {
    const ArrayAndStream& array = arrays[i];
    StreamOptions options = request.options;
    options.view = array.view;
    options.capacity = array.capacity();
    if (summarizes) {
      call.zero(state.summary);
      add_to_summary(call, array.values, state.summary, options);
    }
    if (request.is_relative) {
      run_once(call, op::FindBound::kName, options,
               {{op::FindBound::kSummary, state.summary}, {op::FindBound::kBound, state.bound}});
    }
    write_chunks(call, array, state, options);
    run_once(call, op::FinishStream::kName, options,
             {{op::FinishStream::kBound, state.bound},
              {op::FinishStream::kChunkBytes, state.chunk_bytes},
              {op::FinishStream::kHeader, part_of(array.packed, {0, header_of(array.view).bytes()})},
              {op::FinishStream::kSize, slice(sizes, {i, i + 1})}});
  }
}

void summarize(Call& call, const kl_tensor* given_x, const kl_tensor* given_summary,
               const kl_compress_options* given_options) {
  Request request = read_request(given_options);
  request.options.view = read_compressible("x", given_x);
  const kl_tensor x = as_vector("x", request.options.view);
  const kl_tensor summary = read_exact_vector("summary", given_summary, KL_U64, KL_SUMMARY_LENGTH);
  request.options.view.data = nullptr;
  call.begin({{op::Summarize::kX, x}, {op::Summarize::kSummary, summary}}, {op::Summarize::kName});
  add_to_summary(call, x, summary, request.options);
}

}  // namespace
}  // namespace kernlet

using namespace kernlet;

kl_status kl_compress_worst_size(const kl_tensor* x, const kl_compress_options* options, uint64_t* bytes) {
  return guarded(__func__, [&] {
    read_request(options);
    required("bytes", bytes) = header_of(read_compressible("x", x)).most_stream_bytes();
  });
}

kl_status kl_compress(kl_context* context, int64_t count, const kl_tensor* x, const kl_tensor* packed,
                      const kl_tensor* sizes, const kl_compress_options* options, const kl_call* call) {
  return run_operation(__func__, context, call,
                       [&](Call& current) { compress(current, count, x, packed, sizes, options); });
}

kl_status kl_compress_scratch(kl_context* context, int64_t count, const kl_tensor* x, const kl_tensor* packed,
                              const kl_tensor* sizes, const kl_compress_options* options, uint64_t* bytes) {
  return measure_operation(__func__, context, bytes,
                           [&](Call& current) { compress(current, count, x, packed, sizes, options); });
}

kl_status kl_compress_plan(kl_context* context, int64_t count, const kl_tensor* x, const kl_tensor* packed,
                           const kl_tensor* sizes, const kl_compress_options* options,
                           const kl_plan_options* plan_options, kl_plan** plan) {
  return plan_operation(
      {__func__, context, plan_options, plan},
      [count](Call& call, const auto*... kept) { compress(call, count, kept...); }, argument("x", x, count),
      argument("packed", packed, count), argument("sizes", sizes), growable("options", options, kInCompressOptions));
}

kl_status kl_summarize(kl_context* context, const kl_tensor* x, const kl_tensor* summary,
                       const kl_compress_options* options, const kl_call* call) {
  return run_operation(__func__, context, call, [&](Call& current) { summarize(current, x, summary, options); });
}

kl_status kl_summarize_scratch(kl_context* context, const kl_tensor* x, const kl_tensor* summary,
                               const kl_compress_options* options, uint64_t* bytes) {
  return measure_operation(__func__, context, bytes, [&](Call& current) { summarize(current, x, summary, options); });
}

kl_status kl_summarize_plan(kl_context* context, const kl_tensor* x, const kl_tensor* summary,
                            const kl_compress_options* options, const kl_plan_options* plan_options, kl_plan** plan) {
  return plan_operation({__func__, context, plan_options, plan}, &summarize, argument("x", x),
                        argument("summary", summary), growable("options", options, kInCompressOptions));
}
