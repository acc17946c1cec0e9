// Launches the compressor's kernels. Each waits for the one before in its own code, so all but the first use PDL.
#include <utility>

#include "plugins/families/compress/host/kernels.hpp"
#include "plugins/host/operations.hpp"

namespace kernlet::plugin {
namespace {

using compressed::chunk_count;

constexpr Launch kWithPdl = {.use_pdl = true};
// How far ahead a block of the encoder, and of the decoder, prefetches into L2. From much further, the output evicts
// it.
constexpr i64 kPrefetchedBytes = 2 << 20;
constexpr u32 kPrefetchedChunks = 128;

// The kernels that run before and after the chosen one.
struct Companions {
  uint32_t start;
  uint32_t summarize = 0;
  uint32_t find_bound = 0;
  uint32_t finish = 0;
};

uint32_t first_kernel(const Backend& backend, const char* operation, int dtype = 0) {
  return choose_kernel(backend, {.operation = operation, .dtype = dtype});
}

i64 resident_blocks(const Backend& backend, uint32_t kernel) {
  return i64{backend.host().multiprocessors} * backend.kernel(kernel).blocks_per_sm;
}

i64 warps_of(const Backend& backend, uint32_t kernel) { return backend.kernel(kernel).threads / kernels::kWarpSize; }

i64 batch_length(const Backend& backend, uint32_t kernel) {
  return backend.kernel<CompressKernel>(kernel).tile.chunks_per_block * compressed::kChunkLength;
}

void choose_untyped(const Backend& backend, const Job& job, kl_choice& choice) {
  choice.kernel = choose_kernel(backend, wanted_for(job));
}

void choose_summarize(const Backend& backend, const Job& job, kl_choice& choice) {
  choice.kernel = choose_kernel(backend, wanted_for(job, job[op::Summarize::kX].dtype));
}

void summarize(Backend& backend, const Job& job, const kl_choice& choice) {
  using Op = op::Summarize;
  kernels::SummaryArguments a{};
  a.x = job[Op::kX].data;
  a.summary = job.data<compressed::Summary>(Op::kSummary);
  a.count = job[Op::kX].shape[0];
  a.fill = job.options<Op>().fill;
  a.of_rms = job.options<Op>().of_rms;
  const i64 blocks = std::min(divide_up<i64>(a.count, warps_of(backend, choice.kernel) * compressed::kTileLength),
                              resident_blocks(backend, choice.kernel));
  backend.launch(choice.kernel, blocks, &a, job.stream());
}

void find_bound(Backend& backend, const Job& job, const kl_choice& choice) {
  using Op = op::FindBound;
  kernels::SummaryArguments a{};
  a.summary = job.data<compressed::Summary>(Op::kSummary);
  a.bound = job.data<double>(Op::kBound);
  a.share = job.options<Op>().bound;
  a.of_rms = job.options<Op>().of_rms;
  backend.launch(choice.kernel, 1, &a, job.stream(), kWithPdl);
}

void choose_compress(const Backend& backend, const Job& job, kl_choice& choice) {
  const kl_tensor& x = job[op::Compress::kX];
  choice.kernel = choose_kernel(backend, wanted_for(job, x.dtype));
  choice.scratch_bytes = sizeof(kernels::EncoderState) + sizeof(u64) * chunk_count(x.shape[0]);
  store_state(choice, Companions{backend.helper("start_chunks")});
}

// The look-back's states follow the encoder's in the scratch.
kernels::ArrayToEncode start_chunks(Backend& backend, const Job& job, const kl_choice& choice, i64 first_chunk,
                                    i64 batches) {
  using Op = op::Compress;
  const Op::Options& options = job.options<Op>();
  kernels::StartArguments a{};
  a.array.x = job[Op::kX].data;
  a.array.chunk_bytes = job.data<u64>(Op::kChunkBytes);
  a.array.index = job.data<u32>(Op::kIndex);
  a.array.chunks = job.data<u8>(Op::kChunks);
  a.array.states = job.scratch<u64>(sizeof(kernels::EncoderState));
  a.array.count = job[Op::kX].shape[0];
  a.array.first_chunk = first_chunk;
  a.array.room = job[Op::kChunks].shape[0];
  a.array.batches = batches;
  a.array.has_own_chunks = options.has_own_chunks;
  a.state = job.scratch<kernels::EncoderState>();
  a.found_bound = job.data<double>(Op::kBound);
  a.bound = options.bound;
  a.fill = options.fill;
  a.dtype = job[Op::kX].dtype;
  const uint32_t start = state_of<Companions>(choice).start;
  backend.launch(start, divide_up<i64>(batches, backend.kernel(start).threads), &a, job.stream(), kWithPdl);
  return a.array;
}

void compress(Backend& backend, const Job& job, const kl_choice& choice) {
  using Op = op::Compress;
  const kl_tensor& x = job[Op::kX];
  const i64 batches = divide_up<i64>(x.shape[0], batch_length(backend, choice.kernel));
  const kernels::ArrayToEncode array =
      start_chunks(backend, job, choice, job.axis(Op::kValues).first / compressed::kChunkLength, batches);
  const auto* contest = job.data<compressed::Contest>(Op::kContest);
  const i64 bytes = x.shape[0] * bytes_of_dtype(x.dtype);
  const kernels::CompressArguments a{.state = job.scratch<kernels::EncoderState>(),
                                     .array = array,
                                     .list = {},
                                     .contest = contest,
                                     .handicap = contest != nullptr ? job.options<Op>().handicap() : 0,
                                     .ahead = job.data<u8>(Op::kX) + std::min(bytes, kPrefetchedBytes),
                                     .ahead_bytes = bytes - kPrefetchedBytes};
  backend.launch(choice.kernel, batches, &a, job.stream(), kWithPdl);
}

// The scratch of bricks: the state, the look-back's, and a slot for each warp.
struct BrickLaunch {
  kernels::BrickArguments a{};
  i64 blocks;
  i64 slots_start;
  i64 scratch_bytes;

  BrickLaunch(const Backend& backend, const Job& job, uint32_t kernel) {
    const auto& options = job.options<op::CompressBricks>();
    a.grid = options.header(compressed::Method::kBricks).grid();
    a.bricks = options.bricks;
    a.pitches = options.pitches;
    a.dtype = options.view.dtype;
    const compressed::Brick first = a.grid.brick({{}, {1, 1, 1}}, 0);
    a.symbol_bytes = first.steps() * i64{sizeof(u16)} * compressed::kBrickLanes;
    const i64 most_bytes = compressed::most_brick_bytes(a.grid.brick_values(), a.dtype);
    a.parking_bytes = round_up<i64>(most_bytes / 4, 128);
    a.slot_bytes = round_up<i64>(
        a.symbol_bytes + a.parking_bytes + most_bytes + i64{sizeof(compressed::BrickHead)} + kernels::kBrickSlack, 128);
    const i64 warps = std::min(a.bricks.size(), resident_blocks(backend, kernel) * warps_of(backend, kernel));
    blocks = divide_up(warps, warps_of(backend, kernel));
    slots_start = round_up<i64>(i64{sizeof(kernels::EncoderState)} + i64{sizeof(u64)} * a.bricks.size(), 128);
    scratch_bytes = slots_start + warps * a.slot_bytes;
  }
};

void choose_bricks(const Backend& backend, const Job& job, kl_choice& choice) {
  const int dtype = job[op::Compress::kX].dtype;
  choice.kernel = choose_kernel(backend, wanted_for(job), [&](const KernelInfo& kernel) {
    return (kernel.dtype == KL_F64) == (dtype == KL_F64) ? std::optional(0) : std::nullopt;
  });
  choice.scratch_bytes = BrickLaunch(backend, job, choice.kernel).scratch_bytes;
  store_state(choice, Companions{backend.helper("start_chunks")});
}

void compress_bricks(Backend& backend, const Job& job, const kl_choice& choice) {
  BrickLaunch launch(backend, job, choice.kernel);
  kernels::BrickArguments& a = launch.a;
  a.state = job.scratch<kernels::EncoderState>();
  a.slots = job.scratch(launch.slots_start);
  a.array = start_chunks(backend, job, choice, a.grid.brick(a.bricks, 0).number, a.bricks.size());
  backend.launch(choice.kernel, launch.blocks, &a, job.stream(), kWithPdl);
}

void finish_stream(Backend& backend, const Job& job, const kl_choice& choice) {
  using Op = op::FinishStream;
  const Op::Options& options = job.options<Op>();
  const auto* contest = job.data<compressed::Contest>(Op::kContest);
  const kernels::FinishArguments a{.header = options.header(options.method),
                                   .found_bound = job.data<double>(Op::kBound),
                                   .chunk_bytes = job.data<u64>(Op::kChunkBytes),
                                   .stored_header = job.data<u32>(Op::kHeader),
                                   .size = job.data<i64>(Op::kSize),
                                   .report = job.report(),
                                   .capacity = static_cast<u64>(options.capacity),
                                   .bound = options.bound,
                                   .fill = options.fill,
                                   .contest = contest,
                                   .handicap = contest != nullptr ? options.handicap() : 0,
                                   .listed = nullptr};
  backend.launch(choice.kernel, 1, &a, job.stream(), kWithPdl);
}

// The scratch of many arrays: the state, the arrays, the look-back's states and the batches' owners.
struct ListLayout {
  i64 batches = 0;
  i64 states;
  i64 owners;

  ListLayout(const Backend& backend, const Job& job, uint32_t encoder) {
    using Op = op::CompressMany;
    const i64 arrays = job.options<Op>().arrays;
    for (i64 i = 0; i < arrays; ++i)
      batches += divide_up<i64>(job[Op::of_array(i, Op::kX)].shape[0], batch_length(backend, encoder));
    states = i64{sizeof(kernels::EncoderState)} + arrays * i64{sizeof(kernels::ListedArray)};
    owners = states + batches * i64{sizeof(u64)};
  }
};

void choose_compress_many(const Backend& backend, const Job& job, kl_choice& choice) {
  using Op = op::CompressMany;
  const Op::Options& options = job.options<Op>();
  const int dtype = job[Op::kX].dtype;
  choice.kernel = choose_kernel(backend, wanted_for(job, dtype));
  const Companions others{.start = backend.helper("list_arrays"),
                          .summarize = options.summarizes ? first_kernel(backend, op::Summarize::kName, dtype) : 0,
                          .find_bound = first_kernel(backend, op::FindBound::kName),
                          .finish = first_kernel(backend, op::FinishStream::kName)};
  const ListLayout layout(backend, job, choice.kernel);
  choice.scratch_bytes = layout.owners + layout.batches * sizeof(u32);
  store_state(choice, others);
}

void compress_many(Backend& backend, const Job& job, const kl_choice& choice) {
  using Op = op::CompressMany;
  const Op::Options& options = job.options<Op>();
  const auto others = state_of<Companions>(choice);
  const ListLayout layout(backend, job, choice.kernel);
  const i64 length = batch_length(backend, choice.kernel);
  const kernels::ArrayList list{job.scratch<kernels::ListedArray>(sizeof(kernels::EncoderState)),
                                job.scratch<u32>(layout.owners)};
  kernels::ListArguments a{.list = list,
                           .state = job.scratch<kernels::EncoderState>(),
                           .states = job.scratch<u64>(layout.states),
                           .found_bound = job.data<double>(Op::kBound),
                           .bound = options.bound,
                           .fill = options.fill,
                           .dtype = job[Op::kX].dtype,
                           .first_array = 0,
                           .summarizes = options.summarizes,
                           .arrays = {}};
  u32 first_batch = 0;
  u32 held = 0;
  for (const Op::Array& each : Op::arrays_in(job)) {
    const kl_tensor& x = job[Op::of_array(a.first_array + held, Op::kX)];
    const kl_tensor& packed = job[Op::of_array(a.first_array + held, Op::kPacked)];
    kernels::ArrayToList& own = a.arrays[held++];
    own = {x.data,
           static_cast<u8*>(packed.data),
           job.data<i64>(Op::kSizes) + each.number,
           packed.shape[0],
           first_batch,
           static_cast<u32>(divide_up<i64>(x.shape[0], length)),
           each.rank,
           {}};
    std::ranges::copy(each.shape, own.shape);
    first_batch += own.batches;
    if (held < kernels::ListArguments::kMostArrays && a.first_array + held < options.arrays) continue;
    backend.launch(others.start, held, &a, job.stream(), kWithPdl);
    a.first_array += std::exchange(held, 0);
  }
  if (options.summarizes) {
    const kernels::SummaryArguments summary{nullptr,       nullptr,        nullptr, 0,     options.fill,
                                            options.bound, options.of_rms, list,    length};
    if (layout.batches > 0) backend.launch(others.summarize, layout.batches, &summary, job.stream(), kWithPdl);
    backend.launch(others.find_bound, options.arrays, &summary, job.stream(), kWithPdl);
  }
  const kernels::CompressArguments encoding{a.state, {}, list, nullptr, 0, nullptr, 0};
  if (layout.batches > 0) backend.launch(choice.kernel, layout.batches, &encoding, job.stream(), kWithPdl);
  kernels::FinishArguments finish{};
  finish.report = job.report();
  finish.fill = options.fill;
  finish.listed = list.arrays;
  backend.launch(others.finish, options.arrays, &finish, job.stream(), kWithPdl);
}

// The blocks of open_streams for so many values, should they be in bricks.
u16 openers_for(const Backend& backend, uint32_t opener, i64 values, i64 most) {
  constexpr i64 kValuesOfWarp = 16384;
  return static_cast<u16>(std::clamp<i64>(divide_up(values, kValuesOfWarp * warps_of(backend, opener)), 1,
                                          std::min(resident_blocks(backend, opener), most)));
}

void choose_decompress(const Backend& backend, const Job& job, kl_choice& choice) {
  choice.kernel = choose_kernel(backend, wanted_for(job, job[op::Decompress::kY].dtype));
  choice.scratch_bytes = sizeof(kernels::OpenedStream);
  store_state(choice, Companions{first_kernel(backend, op::DecompressMany::kName)});
}

void decompress(Backend& backend, const Job& job, const kl_choice& choice) {
  using Op = op::Decompress;
  const kl_tensor& y = job[Op::kY];
  const compressed::Request& request = job.options<Op>();
  const uint32_t opener = state_of<Companions>(choice).start;
  kernels::OpenArguments a;  // Only its first stream is read.
  a.common = {job.scratch<kernels::OpenedStream>(),
              nullptr,
              job.data<u32>(Op::kIndex),
              job.data<u8>(Op::kChunks),
              job[Op::kChunks].shape[0],
              job.report(),
              y.dtype};
  a.request = request;
  a.first_stream = 0;
  a.count = 1;
  const i64 values = request.wanted.end() - request.wanted.begin();
  a.streams[0] = {job.data<u8>(Op::kStream),
                  y.data,
                  job[Op::kStream].shape[0],
                  0,
                  0,
                  0,
                  0,
                  0,
                  0,
                  openers_for(backend, opener, values, UINT16_MAX)};
  backend.launch(opener, a.streams[0].openers, &a, job.stream(), kWithPdl);
  const kernels::DecompressArguments decoding{a.common, request.wanted, kPrefetchedChunks};
  if (request.flat_chunks() > 0)
    backend.launch(choice.kernel, request.flat_chunks(), &decoding, job.stream(), kWithPdl);
}

u32 chunks_of_stream(const Job& job, i64 number) {
  using Op = op::DecompressMany;
  const i64 first = Op::arrays_in(job)[number].first;
  const i64 count = job[Op::of_array(number, Op::kY)].shape[0];
  return count == 0 ? 0 : static_cast<u32>(chunk_count(first + count) - first / compressed::kChunkLength);
}

// The chosen kernel opens the streams, and the decoder stands as its `start`. The scratch holds the opened streams, and
// then the blocks' owners.
void choose_decompress_many(const Backend& backend, const Job& job, kl_choice& choice) {
  using Op = op::DecompressMany;
  choose_untyped(backend, job, choice);
  for (i64 i = 0; i < job.options<Op>().arrays; ++i)
    choice.scratch_bytes += sizeof(kernels::OpenedStream) + sizeof(u32) * chunks_of_stream(job, i);
  store_state(choice, Companions{first_kernel(backend, op::Decompress::kName, job[Op::kY].dtype)});
}

void decompress_many(Backend& backend, const Job& job, const kl_choice& choice) {
  using Op = op::DecompressMany;
  constexpr int kMostStreams = kernels::OpenArguments::kMostStreams;
  const Op::Options& options = job.options<Op>();
  kernels::OpenArguments a{};
  a.common = {job.scratch<kernels::OpenedStream>(),
              job.scratch<u32>(options.arrays * i64{sizeof(kernels::OpenedStream)}),
              nullptr,
              nullptr,
              0,
              job.report(),
              job[Op::kY].dtype};
  a.request.whole = options.are_ranges ? -1 : 0;
  u32 blocks = 0;
  u16 openers = 0;
  for (const Op::Array& each : Op::arrays_in(job)) {
    const int number = a.first_stream + a.count;
    const kl_tensor& packed = job[Op::of_array(number, Op::kPacked)];
    const kl_tensor& y = job[Op::of_array(number, Op::kY)];
    const kernels::StreamToOpen& own =
        a.streams[a.count++] = {static_cast<const u8*>(packed.data),
                                y.data,
                                packed.shape[0],
                                each.first,
                                y.shape[0],
                                each.earlier_values,
                                blocks,
                                chunks_of_stream(job, number),
                                openers,
                                openers_for(backend, choice.kernel, y.shape[0], UINT16_MAX / kMostStreams)};
    blocks += own.blocks;
    openers += own.openers;
    if (a.count < kMostStreams && number + 1 < options.arrays) continue;
    backend.launch(choice.kernel, std::exchange(openers, 0), &a, job.stream(), kWithPdl);
    a.first_stream += std::exchange(a.count, 0);
  }
  const kernels::DecompressArguments decoding{a.common, {}, kPrefetchedChunks};
  if (blocks > 0) backend.launch(state_of<Companions>(choice).start, blocks, &decoding, job.stream(), kWithPdl);
}

}  // namespace

Operations compress_operations() {
  return {
      {.name = op::Summarize::kName, .choose = choose_summarize, .run = summarize},
      {.name = op::FindBound::kName, .choose = choose_untyped, .run = find_bound},
      {.name = op::Compress::kName, .choose = choose_compress, .run = compress},
      {.name = op::CompressExponents::kName, .choose = choose_compress, .run = compress},
      {.name = op::CompressBricks::kName, .choose = choose_bricks, .run = compress_bricks},
      {.name = op::DecompressBox::kName, .choose = choose_decompress, .run = decompress},
      {.name = op::CompressMany::kName, .choose = choose_compress_many, .run = compress_many},
      {.name = op::DecompressMany::kName, .choose = choose_decompress_many, .run = decompress_many},
      {.name = op::FinishStream::kName, .choose = choose_untyped, .run = finish_stream},
      {.name = op::Decompress::kName, .choose = choose_decompress, .run = decompress},
  };
}

}  // namespace kernlet::plugin
