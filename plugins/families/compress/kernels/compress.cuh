// Compresses in one pass. A block takes a batch of chunks, and each warp one tile of each chunk. The warps plan
// their tiles, and the block publishes the batch's size. They pack the last bodies in shared memory while the sizes
// of earlier batches arrive, by decoupled look-back.
#pragma once

#include "plugins/families/compress/kernels/look_back.cuh"
#include "plugins/families/compress/kernels/tile_encoder.cuh"

namespace kernlet::kernels {

__device__ __forceinline__ u64* batch_states(EncoderState* state) { return reinterpret_cast<u64*>(state + 1); }

// Runs before `compress`, with a thread for each chunk. It resets the look-back and builds the quantizer.
namespace start_chunks {

using Arguments = CompressArguments;

template <class Arch, class Format, class T, CompressTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  ptx::griddep_wait<Arch>();
  const i64 chunk = i64{blockIdx.x} * kTile.threads() + threadIdx.x;
  if (chunk < compressed::chunk_count(a.count)) batch_states(a.state)[chunk] = 0;
  if (chunk != 0) return;
  const double bound = a.found_bound != nullptr ? *a.found_bound : a.bound;
  a.state->next_batch = 0;
  a.state->earlier_bytes = a.first_chunk == 0 ? 0 : *a.chunk_bytes;
  if (a.dtype == F64::kDtype) {
    a.state->wide = {a.dtype, bound, a.fill};
  } else {
    a.state->narrow = {a.dtype, bound, a.fill};
  }
}

}  // namespace start_chunks

namespace compress {

using Arguments = CompressArguments;

constexpr int kHeadWords = sizeof(compressed::ChunkHead) / 4;

// A chunk's head while it is built, with a partial checksum from each warp.
struct SharedHead {
  u32 checksums[compressed::kChunkTiles];
  alignas(4) u16 descriptors[compressed::kChunkTiles];

  // The head's word that this lane will write. The checksum's lane, and those past the head, get 0.
  [[nodiscard]] __device__ __forceinline__ u32 word(int lane) const {
    return lane >= 1 && lane < kHeadWords ? descriptors[2 * lane - 2] | u32{descriptors[2 * lane - 1]} << 16 : 0;
  }

  // Where a tile's body starts in the chunk, in words, or with kChunkTiles where the chunk ends. A whole warp calls it.
  template <class Arch>
  [[nodiscard]] __device__ __forceinline__ int words_before(int tile) const {
    const int lane = ptx::lane_index();
    const int listed = lane < tile ? compressed::TileDescriptor::from(descriptors[lane]).body_bytes / 4 : 0;
    return kHeadWords + ptx::redux_add<Arch>(listed);
  }
};

template <int kChunks>
struct BatchShared {
  i64 batch;
  u64 start;  // The batch's offset in `a.chunks`.
  SharedHead heads[kChunks];
};

// A warp's part in its block's batch. kTurns warps share a buffer.
template <class Arch, class T, CompressTile kTile, int kTurns = 1>
class BatchEncoder {
 public:
  __device__ __forceinline__ BatchEncoder(const Arguments& a, BatchShared<kTile.chunks_per_block>& shared)
      : a_(a),
        shared_(shared),
        warp_(ptx::warp_index()),
        first_(shared.batch * kTile.chunks_per_block),
        chunks_(kTile.chunks_per_block == 1 ? 1
                                            : static_cast<int>(lesser<i64>(compressed::chunk_count(a.count) - first_,
                                                                           kTile.chunks_per_block))) {}

  // Plans and packs the warp's tiles, and leaves the bodies in shared memory. Returns the batch's bytes in warp 0.
  template <class Quantizer>
  __device__ __forceinline__ int pack(const Quantizer& quantizer) const {
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      if (count_of(chunk) > 0) input_of(chunk).start_rows();
    }
    Input::wait_for_rows();
    int bytes = 0;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      Encoder encoder;
      const auto descriptor = count_of(chunk) > 0 ? encoder.plan(input_of(chunk), quantizer) : Descriptor{};
      if (ptx::lane_index() == 0) shared_.heads[chunk].descriptors[warp_] = descriptor.bits();
      // Publish before the last body is packed, so that later blocks wait less.
      if (chunk == chunks_ - 1) {
        __syncthreads();
        if (warp_ == 0) bytes = publish_size();
      }
      if (descriptor.order != Descriptor::kRawOrder && descriptor.body_bytes > 0)
        encoder.write(input_of(chunk), reinterpret_cast<u32*>(buffer_of(chunk)));
    }
    return bytes;
  }

  __device__ __forceinline__ void add_checksums() const {
    const int lane = ptx::lane_index();
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      SharedHead& head = shared_.heads[chunk];
      u32 checksum = 0;
      for_each_word(chunk, [&](int position, u32 word) { checksum += compressed::checksum_term(word, position); });
      if (warp_ == kTile.warps - 1 && lane < kHeadWords) {
        const u32 own = lane == 0 ? static_cast<u32>(a_.first_chunk + first_ + chunk) : head.word(lane);
        checksum += compressed::checksum_term(own, lane);
      }
      checksum = ptx::redux_add<Arch>(checksum);
      if (lane == 0) head.checksums[warp_] = checksum;
    }
  }

  // Warp 0 finds the batch's offset by the look-back, and writes the index's entries.
  __device__ __forceinline__ void find_offset(int bytes) const {
    const DecoupledLookBack look_back(batch_states(a_.state), shared_.batch);
    const u64 earlier = a_.state->earlier_bytes;
    const u64 start = look_back.exclusive_prefix<Arch>();
    if (ptx::lane_index() == 0) {
      look_back.publish_inclusive_prefix(start + bytes);
      shared_.start = a_.has_own_chunks ? start : earlier + start;
      if (shared_.batch == gridDim.x - 1) *a_.chunk_bytes = earlier + start + bytes;
    }
    u64 end = earlier + start;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      end += bytes_of(chunk);
      if (a_.index != nullptr && ptx::lane_index() < 2)
        a_.index[2 * (first_ + chunk) + ptx::lane_index()] = static_cast<u32>(end >> 32 * ptx::lane_index());
    }
  }

  // Copies the chunks to the stream, as far as it has room. The heads need every warp's checksum.
  template <bool kBodies = true, bool kHeads = true>
  __device__ __forceinline__ void store() const {
    const int lane = ptx::lane_index();
    u64 end = shared_.start;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      u32* const to = reinterpret_cast<u32*>(a_.chunks + end);
      end += bytes_of(chunk);
      if (end > static_cast<u64>(a_.room)) return;
      if constexpr (kBodies) for_each_word(chunk, [&](int position, u32 word) { to[position] = word; });
      if (!kHeads || warp_ != chunk) continue;
      const SharedHead& head = shared_.heads[chunk];
      const u32 checksum = ptx::redux_add<Arch>(lane < kTile.warps ? head.checksums[lane] : 0);
      if (lane < kHeadWords) to[lane] = lane == 0 ? checksum : head.word(lane);
    }
  }

  // All four phases for one chunk. The look-back comes first, since the warps of a buffer pack and store in turn.
  template <class Quantizer>
  __device__ __forceinline__ void encode_in_turns(const Quantizer& quantizer) const {
    static_assert(kTile.chunks_per_block == 1 && !kTile.stages_input, "a buffer holds one body, and no rows");
    Encoder encoder;
    const auto descriptor = count_of(0) > 0 ? encoder.plan(input_of(0), quantizer) : Descriptor{};
    if (ptx::lane_index() == 0) shared_.heads[0].descriptors[warp_] = descriptor.bits();
    __syncthreads();
    if (warp_ == 0) find_offset(publish_size());
    __syncthreads();
#pragma unroll 1
    for (int turn = 0; turn < kTurns; ++turn) {
      if (warp_ % kTurns == turn) {
        if (descriptor.order != Descriptor::kRawOrder && descriptor.body_bytes > 0)
          encoder.write(input_of(0), reinterpret_cast<u32*>(buffer_of(0)));
        add_checksums();
        store<true, false>();
      }
      __syncthreads();
    }
    store<false, true>();
  }

 private:
  using Encoder = TileEncoder<Arch, T, kTile.stages_input>;
  using Input = typename Encoder::Input;
  using Descriptor = compressed::TileDescriptor;

  [[nodiscard]] __device__ __forceinline__ i64 first_of(int chunk) const {
    return (first_ + chunk) * compressed::kChunkLength + warp_ * compressed::kTileLength;
  }
  [[nodiscard]] __device__ __forceinline__ int count_of(int chunk) const {
    return static_cast<int>(lesser<i64>(a_.count - first_of(chunk), compressed::kTileLength));
  }
  [[nodiscard]] __device__ __forceinline__ uint4* buffer_of(int chunk) const {
    return ptx::dynamic_shared() + (chunk * kTile.warps + warp_) / kTurns * (kTileBufferBytes<T, kTile> / 16);
  }
  [[nodiscard]] __device__ __forceinline__ Input input_of(int chunk) const {
    return {static_cast<const typename Input::Bits*>(a_.x) + first_of(chunk), count_of(chunk), buffer_of(chunk)};
  }
  [[nodiscard]] __device__ __forceinline__ int bytes_of(int chunk) const {
    return 4 * shared_.heads[chunk].template words_before<Arch>(compressed::kChunkTiles);
  }

  [[nodiscard]] __device__ __forceinline__ int publish_size() const {
    int bytes = 0;
#pragma unroll
    for (int chunk = 0; chunk < kTile.chunks_per_block; ++chunk) bytes += chunk < chunks_ ? bytes_of(chunk) : 0;
    if (ptx::lane_index() == 0) DecoupledLookBack(batch_states(a_.state), shared_.batch).publish_aggregate(bytes);
    return bytes;
  }

  // Visits each word of the warp's body, with its position in the chunk.
  template <class Visit>
  __device__ __forceinline__ void for_each_word(int chunk, const Visit& visit) const {
    const SharedHead& head = shared_.heads[chunk];
    const auto descriptor = Descriptor::from(head.descriptors[warp_]);
    const int first = head.words_before<Arch>(warp_);
    const int words = descriptor.body_bytes / 4;
    if (descriptor.order == Descriptor::kRawOrder) {
#pragma unroll 1
      for (int word = ptx::lane_index(); word < words; word += kWarpSize)
        visit(first + word, input_of(chunk).raw_word(word));
      return;
    }
    const u32* body = reinterpret_cast<const u32*>(buffer_of(chunk));
#pragma unroll 1
    for (int word = ptx::lane_index(); word < words; word += 2 * kWarpSize) {
      visit(first + word, body[word]);
      if (word + kWarpSize < words) visit(first + word + kWarpSize, body[word + kWarpSize]);
    }
  }

  const Arguments& a_;
  BatchShared<kTile.chunks_per_block>& shared_;
  int warp_;
  i64 first_;  // The batch's first chunk.
  int chunks_;
};

template <class Arch, class Format, class T, CompressTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  static_assert(kTile.warps == compressed::kChunkTiles);
  static_assert(kBatchBufferBytes<T, kTile> + sizeof(BatchShared<kTile.chunks_per_block>) <= Arch::kSharedBytes,
                "the batch does not fit");
  constexpr i64 kBatchBytes = kTile.chunks_per_block * compressed::kChunkLength * sizeof(T);
  __shared__ BatchShared<kTile.chunks_per_block> shared;

  ptx::griddep_wait<Arch>();

  // Draw a batch. blockIdx will not do, since blocks may start in any order. Meanwhile warp 1 prefetches into L2.
  if (threadIdx.x == 0) shared.batch = static_cast<i64>(atomicAdd(&a.state->next_batch, u64{1}));
  if (threadIdx.x == kWarpSize) {
    const i64 ahead = blockIdx.x * kBatchBytes + a.prefetched_bytes;
    ptx::cp_async_bulk_prefetch_l2<Arch>(static_cast<const u8*>(a.x) + ahead,
                                         lesser<i64>(kBatchBytes, a.count * sizeof(T) - ahead));
  }
  const auto quantizer = [&] {
    if constexpr (sizeof(T) == 8) {
      return a.state->wide;
    } else {
      return a.state->narrow;
    }
  }();
  __syncthreads();

  // Pack, checksum, look back, store.
  const BatchEncoder<Arch, T, kTile> encoder(a, shared);
  const int bytes = encoder.pack(quantizer);
  encoder.add_checksums();
  if (threadIdx.x < kWarpSize) encoder.find_offset(bytes);
  __syncthreads();  // The offset and all checksums are in shared memory.
  encoder.store();
}

}  // namespace compress

// The encoder for f64 in 48 KiB of shared memory, which holds the bodies of only half a chunk.
namespace compress_in_turns {

using Arguments = CompressArguments;

template <class Arch, class Format, class T, CompressTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  __shared__ compress::BatchShared<1> shared;
  if (threadIdx.x == 0) shared.batch = static_cast<i64>(atomicAdd(&a.state->next_batch, u64{1}));
  __syncthreads();
  compress::BatchEncoder<Arch, T, kTile, kBufferTurns>(a, shared).encode_in_turns(a.state->wide);
}

}  // namespace compress_in_turns
}  // namespace kernlet::kernels
