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

struct Settings {
  StreamOptions options;
  bool is_relative;
  bool is_high;
  kl_tensor summary;  // The caller's, or absent.

  [[nodiscard]] bool summarizes() const { return is_relative && summary.dtype == 0; }
};

Settings read_request(const kl_compress_options* given) {
  const kl_compress_options own =
      read_struct("options", given, kRelative | KL_COMPRESS_FILL | KL_COMPRESS_HIGH | KL_COMPRESS_COMPLEX);
  if ((own.flags & kRelative) == kRelative) {
    fail(KL_INVALID, "options.flags has both KL_COMPRESS_OF_RANGE and KL_COMPRESS_OF_RMS; choose one");
  }
  if (!std::isfinite(own.bound) || own.bound < 0) {
    fail(KL_INVALID, "options.bound is {}; expected a finite number that is not negative", own.bound);
  }
  const bool has_fill = (own.flags & KL_COMPRESS_FILL) != 0;
  if (!has_fill && own.fill != 0)
    fail(KL_INVALID, "options.fill is {}, but options.flags lacks KL_COMPRESS_FILL", own.fill);

  Settings request{{}, (own.flags & kRelative) != 0, (own.flags & KL_COMPRESS_HIGH) != 0, {}};
  request.options.of_rms = (own.flags & KL_COMPRESS_OF_RMS) != 0;
  request.options.is_complex = (own.flags & KL_COMPRESS_COMPLEX) != 0;
  request.options.bound = std::abs(own.bound);
  request.options.fill = has_fill ? own.fill : no_fill();
  if (own.summary.dtype != 0 || own.summary.data != nullptr) {
    if (!request.is_relative)
      fail(KL_INVALID, "options.summary is given, but options.flags asks for no relative bound");
    request.summary = read_exact_vector("options.summary", &own.summary, KL_U64, KL_SUMMARY_LENGTH);
  }
  return request;
}

// The settings for one array. FP8 has no bound.
Settings settings_for(Settings settings, const ArrayAndStream& array) {
  StreamOptions& options = settings.options;
  options.view = array.view;
  options.capacity = array.capacity();
  if (options.is_complex && !options.header(Method::kFast).may_be_complex())
    fail(KL_INVALID, "options.flags has KL_COMPRESS_COMPLEX, so {} must be f32 or f64 with a first axis of 2",
         array.name);
  if (is_fp8(array.view.dtype) || (settings.is_high && options.bound == 0 && element_bytes(array.view.dtype) == 2)) {
    options.method = Method::kExponents;
    options.bound = 0;
    settings.is_relative = false;
  } else if (settings.is_high && array.count() > 0) {
    options.method = Method::kBricks;
  }
  return settings;
}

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
  static constexpr int64_t kBytes = sizeof(Summary) + 2 * sizeof(u64) + sizeof(Contest);

  State(const Call::Temporary& memory, const Settings& settings)
      : summary(settings.summary.dtype != 0 ? settings.summary : memory.vector(0, KL_U64, KL_SUMMARY_LENGTH)),
        bound(settings.is_relative ? memory.vector(sizeof(Summary), KL_F64, 1) : kl_tensor{}),
        chunk_bytes(memory.vector(sizeof(Summary) + sizeof(u64), KL_U64, 1)),
        contest(settings.options.method == Method::kBricks ? memory.vector(kBytes - sizeof(Contest), KL_U64, 2)
                                                           : kl_tensor{}) {}

  kl_tensor summary;
  kl_tensor bound;  // Absent if the options hold it.
  kl_tensor chunk_bytes;
  kl_tensor contest;  // Absent without bricks.
};

void find_bound(Call& call, const State& state, const StreamOptions& options) {
  run_once(call, op::FindBound::kName, options,
           {{op::FindBound::kSummary, state.summary}, {op::FindBound::kBound, state.bound}});
}

// Absent unless the buffer has room for all of that part.
kl_tensor part_of(const kl_tensor& packed, Range bytes) {
  return bytes.end <= packed.shape[0] ? slice(packed, bytes) : kl_tensor{};
}

// One pass over an array, which writes its chunks or bricks to `packed` as far as that has room.
struct Pass {
  Method method;
  kl_tensor packed;
  kl_tensor bytes;  // Receives their size.
  kl_tensor contest = {};
};

void write_chunks(Call& call, const ArrayAndStream& array, const kl_tensor& bound, const Pass& pass,
                  StreamOptions options) {
  using Op = op::Compress;
  constexpr int64_t kMostScratch = int64_t{1} << 30;  // A GPU needs some for every brick that it works on at once.
  const bool has_bricks = pass.method == Method::kBricks;
  const Header header = options.header(options.method = pass.method);
  const BrickGrid grid = has_bricks ? header.grid() : BrickGrid{};
  const int64_t capacity = pass.packed.shape[0];
  const kl_tensor index = part_of(pass.packed, {header.bytes(), header.chunks_start()});
  const kl_tensor chunks = slice(pass.packed, {std::min<int64_t>(header.chunks_start(), capacity), capacity});
  // For a stream on the host, each piece's chunks are written on the device, and only the bytes used are fetched.
  const bool collects = call.is_staged() && chunks.device == KL_CPU && chunks.shape[0] > 0;
  options.has_own_chunks = collects;

  Step step{.operation = has_bricks ? op::CompressBricks::kName
                                    : (pass.method == Method::kFast ? Op::kName : op::CompressExponents::kName),
            .axes = has_bricks ? axes_of(grid, {{}, {grid.bricks[0], grid.bricks[1], grid.bricks[2]}})
                               : Axes{Axis{array.count(), kChunkLength}},
            .operands = {},
            .options = &options,
            .most_scratch = has_bricks ? kMostScratch : 0};
  step.operands = [&](const Piece& piece) {
    Range entries{piece[0].begin / kChunkLength, chunk_count(piece[0].end)};
    kl_tensor x = slice(array.values, piece[0]);
    int64_t most_bytes = most_chunk_bytes(piece[0].length(), header.dtype());
    if (has_bricks) {
      const BrickPiece own(grid, step.axes, piece);
      entries = own.numbers();
      x = own.part_of(array.values);
      most_bytes = entries.length() * most_brick_bytes(grid.brick_values(), header.dtype());
    }
    return Operands{{Op::kX, x},
                    {Op::kBound, bound},
                    {Op::kChunkBytes, pass.bytes},
                    {Op::kIndex, slice(index, {entries.begin * kIndexEntryBytes, entries.end * kIndexEntryBytes})},
                    {collects ? Op::kChunks.with(Access::kCollect) : Op::kChunks,
                     collects ? host_tensor(nullptr, KL_U8, {most_bytes}) : chunks},
                    {Op::kContest, pass.contest}};
  };
  if (has_bricks) {
    step.options_of = [&](const Piece& piece) {
      const BrickPiece own(grid, step.axes, piece);
      options.bricks = own.bricks;
      options.pitches = own.pitches(call.is_staged() && array.values.device == KL_CPU);
      return OptionsView(&options);
    };
  }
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

// The high level writes bricks, and counts what the fast level would write until that is more. Otherwise the fast level
// takes their place.
void compress_one(Call& call, const ArrayAndStream& array, const Settings& settings, const State& state,
                  const kl_tensor& size) {
  const StreamOptions& options = settings.options;
  if (settings.summarizes()) {
    call.zero(state.summary);
    add_to_summary(call, array.values, state.summary, options);
  }
  if (settings.is_relative) find_bound(call, state, options);
  Pass last{options.method, array.packed, state.chunk_bytes, state.contest};
  if (options.method == Method::kBricks) {
    last.method = Method::kFast;
    call.zero(state.contest);
    write_chunks(call, array, state.bound, {Method::kBricks, array.packed, slice(state.contest, {0, 1})}, options);
    const Pass count{Method::kFast, slice(array.packed, {0, 0}), slice(state.contest, {1, 2}),
                     call.is_staged() ? kl_tensor{} : state.contest};
    write_chunks(call, array, state.bound, count, options);
  }
  const bool is_decided = options.method == Method::kBricks && call.is_staged();
  if (!is_decided || !static_cast<const Contest*>(state.contest.data)->have_bricks_won(options.handicap()))
    write_chunks(call, array, state.bound, last, options);
  using Op = op::FinishStream;
  run_once(call, Op::kName, options,
           {{Op::kBound, state.bound},
            {Op::kChunkBytes, state.chunk_bytes},
            {Op::kHeader, part_of(array.packed, {0, options.header(options.method).bytes()})},
            {Op::kSize, size},
            {Op::kContest, state.contest}});
}

// `settings` and `state` are those of any array of the group.
void compress_together(Call& call, const std::vector<ArrayAndStream>& arrays, const std::vector<int64_t>& group,
                       const Settings& settings, const State& state, const kl_tensor& sizes) {
  using Op = op::CompressMany;
  const StreamOptions& options = settings.options;
  const bool shares_bound = settings.is_relative && !settings.summarizes();
  if (shares_bound) find_bound(call, state, options);
  std::vector<Op::Array> listed;
  for (const int64_t i : group) {
    listed.push_back({i, arrays[i].view.rank, {}});
    std::ranges::copy(shape_of(arrays[i].view), listed.back().shape);
  }
  const auto operands = [&](const Piece& piece) {
    Operands all{{Op::kBound, shares_bound ? state.bound : kl_tensor{}}, {Op::kSizes, sizes}};
    all.reserve(2 + 2 * piece[0].length());
    for (int64_t i = 0; i < piece[0].length(); ++i) {
      all.emplace_back(Op::of_array(i, Op::kX), arrays[group[piece[0].begin + i]].values);
      all.emplace_back(Op::of_array(i, Op::kPacked), arrays[group[piece[0].begin + i]].packed);
    }
    return all;
  };
  std::vector<int64_t> memory;
  const auto options_of = [&](const Piece& piece) {
    return options_for_many<Op>(memory, {0, options.bound, options.fill, settings.summarizes(), options.of_rms},
                                std::span(listed).subspan(piece[0].begin, piece[0].length()));
  };
  call.run({.operation = Op::kName, .axes = {Axis{std::ssize(group)}}, .operands = operands, .options_of = options_of});
}

void compress(Call& call, int64_t count, const kl_tensor* x, const kl_tensor* packed, const kl_tensor* given_sizes,
              const kl_compress_options* given_options) {
  const Settings request = read_request(given_options);
  const std::vector<ArrayAndStream> arrays = read_arrays(count, "x", x, packed);
  if (count == 0) return;
  const kl_tensor sizes = read_exact_vector("sizes", given_sizes, KL_I64, count);
  Operands operands = {{"sizes", Access::kWrite, sizes}, {"options.summary", Access::kRead, request.summary}};
  operands.reserve(2 * count + 4);
  int64_t work = 0;
  for (const ArrayAndStream& array : arrays) {
    operands.emplace_back(array.name.c_str(), Access::kRead, array.values);
    operands.emplace_back(array.packed_name.c_str(), Access::kWrite, array.packed);
    const Settings own = settings_for(request, array);
    work += array.count() * (1 + (own.summarizes() ? 1 : 0) + (own.options.method == Method::kBricks ? 1 : 0)) +
            (own.is_relative ? 2 : 1);
  }
  call.begin(std::move(operands),
             {op::Compress::kName, op::CompressExponents::kName, op::CompressBricks::kName, op::CompressMany::kName,
              op::Summarize::kName, op::FindBound::kName, op::FinishStream::kName});
  call.expect_work(work);

  const Call::Temporary memory = call.temporary({}, [](const Piece&) { return State::kBytes; });
  // A large array fills the GPU alone, and its own kernels are faster.
  constexpr int64_t kMostSharing = int64_t{1} << 23;
  const auto shares_launch = [&](int64_t i) {
    return count > 1 && !request.options.is_complex && call.is_on_gpu() && !call.is_staged() &&
           arrays[i].count() <= kMostSharing && arrays[i].view.dtype != KL_F64 &&
           settings_for(request, arrays[i]).options.method == Method::kFast;
  };
  for (const std::vector<int64_t>& group : by_type(arrays, shares_launch)) {
    const Settings own = settings_for(request, arrays[group[0]]);
    compress_together(call, arrays, group, own, State(memory, own), sizes);
  }
  for (int64_t i = 0; i < count; ++i) {
    if (shares_launch(i)) continue;
    const Settings own = settings_for(request, arrays[i]);
    compress_one(call, arrays[i], own, State(memory, own), slice(sizes, {i, i + 1}));
  }
}

void summarize(Call& call, const kl_tensor* given_x, const kl_tensor* given_summary,
               const kl_compress_options* given_options) {
  Settings request = read_request(given_options);
  request.options.view = read_compressible("x", given_x);
  if (is_fp8(given_x->dtype))
    fail(KL_INVALID, "x.dtype is {}, which is compressed without loss, and has no bound", dtype_name(given_x->dtype));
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
    const kl_tensor view = read_compressible("x", x);
    required("bytes", bytes) = header_for(view.dtype, view.rank, view.shape).most_stream_bytes();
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
