// Runs before `decompress`. The first block of each stream checks its header, and leaves what it says for that kernel.
// A stream of bricks is decoded here instead, by all of its blocks. So the host need not know what a stream is, and one
// without bricks takes no launch for them.
#pragma once

#include "plugins/families/compress/kernels/brick_decoder.cuh"
#include "plugins/families/compress/kernels/stream_header.cuh"

namespace kernlet::kernels {

// A block's copy of one stream's arguments, with what follows from the header.
struct OpeningShared {
  HeaderWords stored;
  StreamToOpen stream;
  compressed::Request request;
  OpenedStream opened;
  compressed::BrickGrid grid;
  compressed::BrickBox box;
  BrickOutput output;
};

// One thread does this.
__device__ __forceinline__ void open_header(OpeningShared& shared, const DecoderShared& common, bool reports) {
  const compressed::Header& header = shared.stored.header;
  const compressed::Request& request = shared.request;
  const StreamToOpen& stream = shared.stream;
  OpenedStream& opened = shared.opened;
  opened = {};
  opened.y = stream.y;
  opened.first = request.wanted.first;
  opened.wanted = request.wanted.count;
  opened.first_chunk = request.first_flat_chunk() - stream.first_block;
  opened.end_chunk = request.first_flat_chunk() + request.flat_chunks();
  opened.earlier_values = request.earlier_values;
  compressed::Fault fault = header.check(request.capacity);
  if (fault == compressed::kSound && !header.holds(common.dtype, request.wanted, request.whole))
    fault = compressed::kOtherArray;
  if (fault != compressed::kSound) {
    if (reports) report_fault(common.report, fault, request.earlier_values + request.wanted.begin());
    return;
  }
  const i64 chunks_start = header.chunks_start();
  opened.method = header.method();
  opened.index = reinterpret_cast<const u32*>(stream.packed + header.bytes());
  opened.chunks = stream.packed + chunks_start;
  opened.end_byte = opened.all_bytes = header.stream_bytes - chunks_start;
  opened.count = header.count();
  opened.step = header.step;
  // A piece of a stream brings its own part of the index and of the chunks.
  if (common.index != nullptr) {
    opened.index = common.index - 2 * greater<i64>(request.first_chunk - 1, 0);
    opened.first_byte = chunk_start(opened.index, request.first_chunk);
    opened.end_byte = opened.first_byte + common.chunk_bytes;
    opened.chunks = common.chunks - opened.first_byte;
  }
  if (!header.has_bricks() || request.wanted.count == 0) return;
  shared.grid = header.grid();
  shared.box = request.part.size() != 0 ? request.part : shared.grid.around(request.wanted);
  shared.output = {stream.y, shared.grid.pitches(), static_cast<u64>(request.wanted.count),
                   request.wanted.is_box() ? &request.wanted : nullptr};
  if (!request.wanted.is_box()) shared.output.pitches.skipped = request.wanted.first;
  if (request.pitches.plane != 0) shared.output = {stream.y, request.pitches, u64{1} << 60, nullptr};
}

template <class Arch, int kWarps>
__device__ __forceinline__ void decode_bricks(const OpeningShared& shared, const DecoderShared& common, int block) {
  __shared__ SymbolTables tables;
  __shared__ DecoderRing rings[kWarps];
  const OpenedStream& opened = shared.opened;
  if (__syncthreads_or(i64{block} * kWarps >= shared.box.size() ? 1 : 0) != 0) return;
  i64 first_damaged = -1;
  tables.fill(kWarps * kWarpSize);
  __syncthreads();
#pragma unroll 1
  for (i64 index = block * kWarps + ptx::warp_index(); is_uniformly(index < shared.box.size());
       index += shared.stream.openers * kWarps) {
    const compressed::Brick brick = uniform_brick(shared.grid.brick(shared.box, index));
    const u64 start = chunk_start(opened.index, brick.number);
    const u64 end = chunk_start(opened.index, brick.number + 1);
    BrickDecoder<Arch> decoder(shared.grid, brick, shared.output, common.dtype, opened.step, rings[ptx::warp_index()]);
    const bool is_present = compressed::is_brick_span(start, end, shared.grid, common.dtype) &&
                            start >= opened.first_byte && end <= opened.end_byte &&
                            (brick.number < shared.grid.count() - 1 || end == opened.all_bytes);
    if (is_uniformly(is_present) && decoder.decode(reinterpret_cast<const u32*>(opened.chunks + start),
                                                   uniform(static_cast<int>(end - start)), tables))
      continue;
    if (first_damaged < 0) first_damaged = shared.grid.pitches().offset(brick.corner);
    decoder.poison();
    __syncwarp();
  }
  if (first_damaged >= 0 && ptx::lane_index() == 0)
    report_fault(common.report, compressed::kDamaged,
                 opened.earlier_values + greater(first_damaged, shared.request.wanted.begin()));
}

// While the header is checked, the index and the first chunks arrive in L2. Each block asks for its share.
template <class Arch>
__device__ __forceinline__ void prefetch_start(const StreamToOpen& stream, int block) {
  constexpr i64 kMostBytes = 1 << 20;
  const auto bytes = static_cast<int>(lesser(stream.packed_bytes, i64{kMostBytes}));
  const int share = divide_up<int>(bytes, stream.openers);
  ptx::cp_async_bulk_prefetch_l2<Arch>(stream.packed + block * share, min(share, bytes - block * share));
}

namespace open_streams {

using Arguments = OpenArguments;

template <class Arch, class Format, class T, CompressTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  static_assert(kTile.threads() >= sizeof(HeaderWords));
  alignas(16) __shared__ u8 memory[sizeof(OpeningShared)];
  auto& shared = *reinterpret_cast<OpeningShared*>(memory);
  int number = 0;
#pragma unroll 1
  for (int step = a.count > 1 ? 32 : 0; step > 0; step /= 2)
    number += number + step < a.count && a.streams[number + step].first_opener <= blockIdx.x ? step : 0;
  const StreamToOpen& stream = a.streams[number];
  const int block = static_cast<int>(blockIdx.x - stream.first_opener);
  if (threadIdx.x < sizeof(a.request) / 8)
    reinterpret_cast<u64*>(&shared.request)[threadIdx.x] = reinterpret_cast<const u64*>(&a.request)[threadIdx.x];
  ptx::griddep_wait<Arch>();
  if (threadIdx.x < sizeof(HeaderWords))
    shared.stored.bytes[threadIdx.x] = threadIdx.x < stream.packed_bytes ? stream.packed[threadIdx.x] : 0;
  if (threadIdx.x == kTile.threads() - 1 && a.common.owners == nullptr && a.request.wanted.first == 0 &&
      !a.request.wanted.is_box())
    prefetch_start<Arch>(stream, block);
  __syncthreads();
  if (a.common.owners != nullptr) {
#pragma unroll 1
    for (u32 i = block * kTile.threads() + threadIdx.x; i < stream.blocks; i += stream.openers * kTile.threads())
      a.common.owners[stream.first_block + i] = a.first_stream + number;
  }
  if (block != 0 && __syncthreads_or(shared.stored.header.has_bricks() ? 1 : 0) == 0) return;
  if (threadIdx.x == 0) {
    shared.stream = stream;
    if (a.common.owners != nullptr) {
      compressed::Request& request = shared.request;
      request.wanted.first = stream.first;
      request.wanted.count = stream.count;
      request.whole = request.whole < 0 ? -1 : stream.count;
      request.capacity = stream.packed_bytes;
      request.earlier_values = stream.earlier_values;
    }
    open_header(shared, a.common, block == 0);
    if (block == 0) a.common.opened[a.first_stream + number] = shared.opened;
  }
  __syncthreads();
  if (__syncthreads_or(shared.opened.method == compressed::Method::kBricks && shared.opened.wanted != 0 ? 1 : 0) != 0)
    decode_bricks<Arch, kTile.warps>(shared, a.common, block);
}

}  // namespace open_streams
}  // namespace kernlet::kernels
