// Launches the compressor's kernels. Each waits for the one before in its own code, so all may overlap.
#include "plugins/families/compress/host/kernels.hpp"
#include "plugins/families/compress/host/operations.hpp"
#include "plugins/host/operations.hpp"

namespace kernlet::plugin {
namespace {

using compressed::chunk_count;

constexpr Launch kWithPdl = {.use_pdl = true};
constexpr i64 kPrefetchedBytes = 8 << 20;
constexpr u32 kPrefetchedChunks = 512;
constexpr int kNoOperand = -1;

template <const Operation* kOperation, int kTypedOperand>
uint32_t choose_by_type(const Backend& backend, const Job& job) {
  const int dtype = kTypedOperand == kNoOperand ? KL_F32 : job.tensor(kTypedOperand).dtype;
  return choose_kernel<CompressKernel>(backend, {kOperation->name, 0, dtype, job.call().kernel},
                                       [](const CompressKernel&) { return std::optional(0); });
}

template <class T>
T* data_of(const Job& job, int operand) {
  const kl_tensor& tensor = job.tensor(operand);
  return tensor.dtype != 0 ? static_cast<T*>(tensor.data) : nullptr;
}

bool has_flag(const Job& job, u32 flag) { return (job.stream_options().flags & flag) != 0; }

void summarize(Backend& backend, const Job& job, uint32_t kernel) {
  const kl_tensor& x = job.tensor(0);
  const kernels::CompressTile& tile = backend.kernel<CompressKernel>(kernel).tile;
  const kernels::SummaryArguments a{
      x.data, data_of<compressed::Summary>(job, 1), nullptr, x.shape[0], job.stream_options().fill,
      0,      has_flag(job, KL_STREAM_OF_RMS)};
  const i64 blocks = std::min(divide_up<i64>(a.count, i64{tile.warps} * compressed::kTileLength),
                              i64{backend.host().multiprocessors} * tile.blocks_per_sm);
  backend.launch(kernel, blocks, &a, job.call().stream);
}

void find_bound(Backend& backend, const Job& job, uint32_t kernel) {
  const kernels::SummaryArguments a{nullptr, data_of<compressed::Summary>(job, 0), data_of<double>(job, 1),        0,
                                    0,       job.stream_options().bound,           has_flag(job, KL_STREAM_OF_RMS)};
  backend.launch(kernel, 1, &a, job.call().stream, kWithPdl);
}

uint64_t compress_scratch(const Backend& /*backend*/, const Job& job, uint32_t /*kernel*/) {
  return sizeof(kernels::EncoderState) + sizeof(u64) * chunk_count(job.tensor(0).shape[0]);
}

void compress(Backend& backend, const Job& job, uint32_t kernel) {
  const kl_tensor& x = job.tensor(0);
  const kernels::CompressArguments a{.x = x.data,
                                     .found_bound = data_of<double>(job, 1),
                                     .chunk_bytes = data_of<u64>(job, 2),
                                     .index = data_of<u32>(job, 3),
                                     .chunks = data_of<u8>(job, 4),
                                     .state = static_cast<kernels::EncoderState*>(job.call().scratch.data),
                                     .count = x.shape[0],
                                     .first_chunk = job.origin() / compressed::kChunkLength,
                                     .room = job.tensor(4).shape[0],
                                     .prefetched_bytes = kPrefetchedBytes,
                                     .bound = job.stream_options().bound,
                                     .fill = job.stream_options().fill,
                                     .dtype = x.dtype,
                                     .has_own_chunks = has_flag(job, KL_STREAM_OWN_CHUNKS)};
  const uint32_t start = backend.helper("start_chunks");
  const i64 chunks = chunk_count(a.count);
  backend.launch(start, divide_up<i64>(chunks, backend.kernel(start).threads), &a, job.call().stream, kWithPdl);
  backend.launch(kernel, divide_up<i64>(chunks, backend.kernel<CompressKernel>(kernel).tile.depth), &a,
                 job.call().stream, kWithPdl);
}

void finish_stream(Backend& backend, const Job& job, uint32_t kernel) {
  const kl_stream_options& options = job.stream_options();
  const kernels::FinishArguments a{
      .header = compressed::header_for(options.view.dtype, options.view.rank, options.view.shape),
      .found_bound = data_of<double>(job, 0),
      .chunk_bytes = data_of<u64>(job, 1),
      .stored_header = data_of<u32>(job, 2),
      .size = data_of<i64>(job, 3),
      .report = job.report(),
      .capacity = static_cast<u64>(job.second_length()),
      .bound = options.bound,
      .fill = options.fill};
  backend.launch(kernel, 1, &a, job.call().stream, kWithPdl);
}

uint64_t decompress_scratch(const Backend& /*backend*/, const Job& /*job*/, uint32_t /*kernel*/) {
  return sizeof(kernels::OpenedStream);
}

void decompress(Backend& backend, const Job& job, uint32_t kernel) {
  const kl_tensor& y = job.tensor(3);
  const kl_tensor& view = job.stream_options().view;
  const kernels::DecompressArguments a{
      .packed = data_of<u8>(job, 0),
      .index = data_of<u32>(job, 1),
      .chunks = data_of<u8>(job, 2),
      .y = y.data,
      .opened = static_cast<kernels::OpenedStream*>(job.call().scratch.data),
      .report = job.report(),
      .packed_bytes = job.tensor(0).shape[0],
      .chunk_bytes = job.tensor(2).shape[0],
      .capacity = static_cast<u64>(job.second_length()),
      .first = job.origin(),
      .count = y.shape[0],
      .whole = has_flag(job, KL_STREAM_RANGE) ? -1 : compressed::header_for(view.dtype, view.rank, view.shape).count(),
      .earlier_values = job.second_origin(),
      .prefetched_chunks = kPrefetchedChunks,
      .dtype = y.dtype};
  backend.launch(backend.helper("open_stream"), 1, &a, job.call().stream, kWithPdl);
  if (a.count == 0) return;
  backend.launch(kernel, chunk_count(a.first + a.count) - a.first / compressed::kChunkLength, &a, job.call().stream,
                 kWithPdl);
}

}  // namespace

const Operation kSummarize = {"summarize", 2, choose_by_type<&kSummarize, 0>, summarize, nullptr, Options::kOfStream};
const Operation kFindBound = {"find_bound", 2,       choose_by_type<&kFindBound, kNoOperand>,
                              find_bound,   nullptr, Options::kOfStream};
const Operation kCompress = {"compress",        5, choose_by_type<&kCompress, 0>, compress, compress_scratch,
                             Options::kOfStream};
const Operation kFinishStream = {"finish_stream", 4,       choose_by_type<&kFinishStream, kNoOperand>,
                                 finish_stream,   nullptr, Options::kOfStream};
const Operation kDecompress = {"decompress",      4, choose_by_type<&kDecompress, 3>, decompress, decompress_scratch,
                               Options::kOfStream};

}  // namespace kernlet::plugin
