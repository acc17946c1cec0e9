// Launches the compressor's kernels. Each waits for the one before in its own code, so all but the first use PDL.
#include "plugins/families/compress/host/kernels.hpp"
#include "plugins/host/operations.hpp"

namespace kernlet::plugin {
namespace {

using compressed::chunk_count;

constexpr Launch kWithPdl = {.use_pdl = true};
// How far ahead a block of the encoder, and of the decoder, prefetches into L2.
constexpr i64 kPrefetchedBytes = 8 << 20;
constexpr u32 kPrefetchedChunks = 512;

// The helper kernel that runs before the chosen one.
struct Prologue {
  uint32_t kernel;
};

void choose_untyped(const Backend& backend, const Job& job, kl_choice& choice) {
  choice.kernel = choose_kernel(backend, wanted_for(job));
}

void choose_summarize(const Backend& backend, const Job& job, kl_choice& choice) {
  choice.kernel = choose_kernel(backend, wanted_for(job, job[op::Summarize::kX].dtype));
}

void summarize(Backend& backend, const Job& job, const kl_choice& choice) {
  using Op = op::Summarize;
  const KernelInfo& kernel = backend.kernel(choice.kernel);
  kernels::SummaryArguments a{};
  a.x = job[Op::kX].data;
  a.summary = job.data<compressed::Summary>(Op::kSummary);
  a.count = job[Op::kX].shape[0];
  a.fill = job.options<Op>().fill;
  a.of_rms = job.options<Op>().of_rms;
  const i64 warps = kernel.threads / kernels::kWarpSize;
  const i64 blocks = std::min(divide_up<i64>(a.count, warps * compressed::kTileLength),
                              i64{backend.host().multiprocessors} * kernel.blocks_per_sm);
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
  store_state(choice, Prologue{backend.helper("start_chunks")});
}

void compress(Backend& backend, const Job& job, const kl_choice& choice) {
  using Op = op::Compress;
  const kl_tensor& x = job[Op::kX];
  const Op::Options& options = job.options<Op>();
  const kernels::CompressArguments a{.x = x.data,
                                     .found_bound = job.data<double>(Op::kBound),
                                     .chunk_bytes = job.data<u64>(Op::kChunkBytes),
                                     .index = job.data<u32>(Op::kIndex),
                                     .chunks = job.data<u8>(Op::kChunks),
                                     .state = job.scratch<kernels::EncoderState>(),
                                     .count = x.shape[0],
                                     .first_chunk = job.axis(Op::kValues).first / compressed::kChunkLength,
                                     .room = job[Op::kChunks].shape[0],
                                     .prefetched_bytes = kPrefetchedBytes,
                                     .bound = options.bound,
                                     .fill = options.fill,
                                     .dtype = x.dtype,
                                     .has_own_chunks = options.has_own_chunks};
  const uint32_t start = state_of<Prologue>(choice).kernel;
  const i64 chunks = chunk_count(a.count);
  const i64 chunks_in_block = backend.kernel<CompressKernel>(choice.kernel).tile.chunks_per_block;
  backend.launch(start, divide_up<i64>(chunks, backend.kernel(start).threads), &a, job.stream(), kWithPdl);
  backend.launch(choice.kernel, divide_up(chunks, chunks_in_block), &a, job.stream(), kWithPdl);
}

compressed::Header header_of(const kl_tensor& view) {
  return compressed::header_for(view.dtype, view.rank, view.shape);
}

void finish_stream(Backend& backend, const Job& job, const kl_choice& choice) {
  using Op = op::FinishStream;
  const Op::Options& options = job.options<Op>();
  const kernels::FinishArguments a{.header = header_of(options.view),
                                   .found_bound = job.data<double>(Op::kBound),
                                   .chunk_bytes = job.data<u64>(Op::kChunkBytes),
                                   .stored_header = job.data<u32>(Op::kHeader),
                                   .size = job.data<i64>(Op::kSize),
                                   .report = job.report(),
                                   .capacity = static_cast<u64>(options.capacity),
                                   .bound = options.bound,
                                   .fill = options.fill};
  backend.launch(choice.kernel, 1, &a, job.stream(), kWithPdl);
}

void choose_decompress(const Backend& backend, const Job& job, kl_choice& choice) {
  choice.kernel = choose_kernel(backend, wanted_for(job, job[op::Decompress::kY].dtype));
  choice.scratch_bytes = sizeof(kernels::OpenedStream);
  store_state(choice, Prologue{backend.helper("open_stream")});
}

void decompress(Backend& backend, const Job& job, const kl_choice& choice) {
  using Op = op::Decompress;
  const kl_tensor& y = job[Op::kY];
  const Op::Options& options = job.options<Op>();
  const kernels::DecompressArguments a{.packed = job.data<u8>(Op::kStream),
                                       .index = job.data<u32>(Op::kIndex),
                                       .chunks = job.data<u8>(Op::kChunks),
                                       .y = y.data,
                                       .opened = job.scratch<kernels::OpenedStream>(),
                                       .report = job.report(),
                                       .packed_bytes = job[Op::kStream].shape[0],
                                       .chunk_bytes = job[Op::kChunks].shape[0],
                                       .capacity = static_cast<u64>(options.capacity),
                                       .first = job.axis(Op::kValues).first,
                                       .count = y.shape[0],
                                       .whole = options.is_range ? -1 : header_of(options.view).count(),
                                       .earlier_values = options.earlier_values,
                                       .prefetched_chunks = kPrefetchedChunks,
                                       .dtype = y.dtype};
  backend.launch(state_of<Prologue>(choice).kernel, 1, &a, job.stream(), kWithPdl);
  if (a.count == 0) return;
  const i64 chunks = chunk_count(a.first + a.count) - a.first / compressed::kChunkLength;
  backend.launch(choice.kernel, chunks, &a, job.stream(), kWithPdl);
}

}  // namespace

Operations compress_operations() {
  return {
      {.name = op::Summarize::kName, .choose = choose_summarize, .run = summarize},
      {.name = op::FindBound::kName, .choose = choose_untyped, .run = find_bound},
      {.name = op::Compress::kName, .choose = choose_compress, .run = compress},
      {.name = op::FinishStream::kName, .choose = choose_untyped, .run = finish_stream},
      {.name = op::Decompress::kName, .choose = choose_decompress, .run = decompress},
  };
}

}  // namespace kernlet::plugin
