// Compresses in one pass. A block takes a batch of chunks, and each warp one tile of each chunk. The warps plan
// their tiles, and the block publishes the batch's size. They pack the last bodies in shared memory while the sizes
// of earlier batches arrive, by decoupled look-back.
#pragma once

#include "plugins/families/compress/kernels/exponent_encoder.cuh"
#include "plugins/families/compress/kernels/look_back.cuh"
#include "plugins/families/compress/kernels/tile_encoder.cuh"

namespace kernlet::kernels {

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
  i64 batch;  // In its array.
  u64 start;  // The batch's offset in the array's `chunks`.
  SharedHead heads[kChunks];
};

// One thread draws a batch. For the look-back blockIdx will not do, since blocks may start in any order.
__device__ __forceinline__ i64 draw_batch(const Arguments& a) {
  return static_cast<i64>(atomicAdd(&a.state->next_batch, u64{1}));
}

// A whole block calls this. While the chunks are counted, their size grows under its eyes.
__device__ __forceinline__ bool have_bricks_won(const Arguments& a) {
  if (a.contest == nullptr) return false;
  const volatile compressed::Contest& sizes = *a.contest;
  const bool have_won =
      threadIdx.x == 0 && compressed::Contest{sizes.brick_bytes, sizes.chunk_bytes}.have_bricks_won(a.handicap);
  return __syncthreads_or(have_won ? 1 : 0) != 0;
}

// A warp's part in its block's batch. kTurns warps share a buffer.
template <class Arch, class T, CompressTile kTile, bool kCodesExponents = false, int kTurns = 1>
class BatchEncoder {
 public:
  __device__ __forceinline__ BatchEncoder(const ArrayToEncode& array, const FoundOnDevice& found,
                                          BatchShared<kTile.chunks_per_block>& shared)
      : a_(array),
        found_(found),
        shared_(shared),
        warp_(ptx::warp_index()),
        first_(shared.batch * kTile.chunks_per_block),
        chunks_(kTile.chunks_per_block == 1 ? 1
                                            : static_cast<int>(lesser<i64>(compressed::chunk_count(a_.count) - first_,
                                                                           kTile.chunks_per_block))) {}

  [[nodiscard]] __device__ __forceinline__ bool only_counts() const { return a_.only_counts(); }

  // Plans and packs the warp's tiles, and leaves the bodies in shared memory. Returns the batch's bytes in warp 0.
  template <class Quantizer>
  [[nodiscard]] __device__ __forceinline__ int pack(const Quantizer& quantizer) const {
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      if (count_of(chunk) > 0) input_of(chunk).start_rows();
    }
    Input::wait_for_rows();
    if constexpr (kCodesExponents) {
      return pack_weights();
    } else {
      int bytes = 0;
#pragma unroll 1
      for (int chunk = 0; chunk < chunks_; ++chunk) {
        Encoder encoder;
        const auto descriptor = count_of(chunk) > 0 ? encoder.plan(input_of(chunk), quantizer) : Descriptor{};
        announce(chunk, descriptor.bits());
        // Publish before the last body is packed, so that later blocks wait less.
        if (chunk == chunks_ - 1) bytes = publish_size();
        if (descriptor.order != Descriptor::kRawOrder && descriptor.body_bytes > 0 && !only_counts())
          encoder.write(input_of(chunk), reinterpret_cast<u32*>(buffer_of(chunk)));
      }
      return bytes;
    }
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

  // A count needs no offsets, so the batches add to it in any order.
  __device__ __forceinline__ void add_to_count(int bytes) const {
    if (threadIdx.x == 0) atomicAdd(a_.chunk_bytes, static_cast<u64>(bytes));
  }

  // Warp 0 finds the batch's offset by the look-back, and writes the index's entries.
  __device__ __forceinline__ void find_offset(int bytes) const {
    const DecoupledLookBack look_back(a_.states, shared_.batch);
    const u64 earlier = found_.earlier_bytes;
    const u64 start = look_back.exclusive_prefix<Arch>();
    if (ptx::lane_index() == 0) {
      look_back.publish_inclusive_prefix(start + bytes);
      shared_.start = a_.has_own_chunks ? start : earlier + start;
      if (shared_.batch == a_.batches - 1) *a_.chunk_bytes = earlier + start + bytes;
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
  __device__ __forceinline__ void encode_in_turns() const {
    static_assert(kTile.chunks_per_block == 1 && !kTile.stages_input, "a buffer holds one body, and no rows");
    Encoder encoder;
    const auto descriptor = count_of(0) > 0 ? encoder.plan(input_of(0), found_.wide) : Descriptor{};
    announce(0, descriptor.bits());
    const int bytes = publish_size();
    if (only_counts()) return add_to_count(bytes);
    if (warp_ == 0) find_offset(bytes);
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

  __device__ __forceinline__ void announce(int chunk, u32 descriptor) const {
    if (ptx::lane_index() == 0) shared_.heads[chunk].descriptors[warp_] = descriptor;
  }

  [[nodiscard]] __device__ __forceinline__ int pack_weights() const {
    __shared__ ExponentTable tables[kTile.warps];
    u32 unsuited = 0;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      u32 descriptor = 0;
      if (__any_sync(ptx::kFullMask, count_of(chunk) > 0) != 0) {
        descriptor = ExponentEncoder<Arch, T>().encode(input_of(chunk).raw_bytes(), buffer_of(chunk), tables[warp_]);
        unsuited |= descriptor == 0 ? 1 << chunk : 0;
      }
      announce(chunk, descriptor);
    }
#pragma unroll 1
    for (int chunk = 0; unsuited >> chunk != 0; ++chunk) {
      if ((unsuited >> chunk & 1) != 0)
        announce(chunk, pack_exactly(input_of(chunk), reinterpret_cast<u32*>(buffer_of(chunk))).bits());
    }
    return publish_size();
  }

  // A tile of weights whose exponents are not coded. It is rare, and inlined it would make the others spill.
  static __device__ __noinline__ Descriptor pack_exactly(Input input, u32* body) {
    if constexpr (sizeof(T) == 1) {
      return {input.raw_bytes(), Descriptor::kRawOrder, compressed::TileKind::kExact};
    } else {
      Encoder encoder;
      const Descriptor descriptor = encoder.plan(input, {});
      if (descriptor.order != Descriptor::kRawOrder && descriptor.body_bytes > 0) encoder.write(input, body);
      return descriptor;
    }
  }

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

  // All warps call this, once they have announced their tiles.
  [[nodiscard]] __device__ __forceinline__ int publish_size() const {
    __syncthreads();
    if (warp_ != 0) return 0;
    int bytes = 0;
#pragma unroll
    for (int chunk = 0; chunk < kTile.chunks_per_block; ++chunk) bytes += chunk < chunks_ ? bytes_of(chunk) : 0;
    if (ptx::lane_index() == 0) DecoupledLookBack(a_.states, shared_.batch).publish_aggregate(bytes);
    return bytes;
  }

  // Visits each word of the warp's body, with its position in the chunk.
  template <class Visit>
  __device__ __forceinline__ void for_each_word(int chunk, const Visit& visit) const {
    const SharedHead& head = shared_.heads[chunk];
    const auto descriptor = Descriptor::from(head.descriptors[warp_]);
    const int first = head.words_before<Arch>(warp_);
    const int words = descriptor.body_bytes / 4;
    if (descriptor.is_raw()) {
#pragma unroll 1
      for (int word = ptx::lane_index(); word < words; word += kWarpSize)
        visit(first + word, input_of(chunk).raw_word(word));
      return;
    }
    const u32* body = reinterpret_cast<const u32*>(buffer_of(chunk));
    int word = ptx::lane_index();
    if (kCodesExponents && descriptor.has_exponents()) {
      constexpr int kPlanes = compressed::ExponentLayout::of(T::kDtype).words_before_tail() / kWarpSize;
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane, word += kWarpSize) visit(first + word, body[word]);
    }
#pragma unroll 1
    for (; word < words; word += 2 * kWarpSize) {
      visit(first + word, body[word]);
      if (word + kWarpSize < words) visit(first + word + kWarpSize, body[word + kWarpSize]);
    }
  }

  const ArrayToEncode& a_;
  const FoundOnDevice& found_;
  BatchShared<kTile.chunks_per_block>& shared_;
  int warp_;
  i64 first_;  // The batch's first chunk.
  int chunks_;
};

// Pack, checksum, look back, store.
template <class Arch, class T, CompressTile kTile, bool kCodesExponents, class Quantizer>
__device__ __forceinline__ void encode_batch(const BatchEncoder<Arch, T, kTile, kCodesExponents>& encoder,
                                             const Quantizer& quantizer) {
  static_assert(kTile.warps == compressed::kChunkTiles);
  static_assert(kBatchBufferBytes<T, kTile> + sizeof(BatchShared<kTile.chunks_per_block>) <= Arch::kSharedBytes,
                "the batch does not fit");
  const int bytes = encoder.pack(quantizer);
  if (encoder.only_counts()) return encoder.add_to_count(bytes);
  encoder.add_checksums();
  if (threadIdx.x < kWarpSize) encoder.find_offset(bytes);
  __syncthreads();  // The offset and all checksums are in shared memory.
  encoder.store();
}

template <class Arch, class Format, class T, CompressTile kTile, bool kCodesExponents = false>
__device__ __forceinline__ void run(const Arguments& a) {
  constexpr i64 kBatchBytes = kTile.chunks_per_block * compressed::kChunkLength * sizeof(T);
  __shared__ BatchShared<kTile.chunks_per_block> shared;
  ptx::griddep_wait<Arch>();
  if (have_bricks_won(a)) return;

  // While the batch is drawn, warp 1 prefetches into L2.
  if (threadIdx.x == 0) shared.batch = a.array.only_counts() ? blockIdx.x : draw_batch(a);
  if (threadIdx.x == kWarpSize) {
    const i64 skipped = blockIdx.x * kBatchBytes;
    ptx::cp_async_bulk_prefetch_l2<Arch>(a.ahead + skipped, lesser<i64>(kBatchBytes, a.ahead_bytes - skipped));
  }
  const auto quantizer = a.state->found.quantizer<typename Element<T>::Real>();
  __syncthreads();
  encode_batch<Arch, T, kTile, kCodesExponents>({a.array, a.state->found, shared}, quantizer);
}

}  // namespace compress

// The same for a list of arrays. A block copies its own to shared memory.
namespace compress_listed {

using Arguments = CompressArguments;

template <class Arch, class Format, class T, CompressTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  constexpr int kWords = (sizeof(ArrayToEncode) + sizeof(FoundOnDevice)) / 8;
  static_assert(kWords <= kWarpSize);
  __shared__ compress::BatchShared<kTile.chunks_per_block> shared;
  __shared__ u64 words[kWords];
  ptx::griddep_wait<Arch>();
  if (threadIdx.x < kWarpSize) {
    if (threadIdx.x == 0) shared.batch = compress::draw_batch(a);
    __syncwarp();
    const ListedArray& own = a.list.arrays[a.list.owners[shared.batch]];
    if (threadIdx.x < kWords) words[threadIdx.x] = reinterpret_cast<const u64*>(&own)[threadIdx.x];
    __syncwarp();
    if (threadIdx.x == 0) shared.batch -= own.to_encode.first_batch;
  }
  __syncthreads();
  const auto& listed = *reinterpret_cast<const ListedArray*>(words);
  const auto quantizer = listed.found.narrow;
  compress::encode_batch<Arch, T, kTile, false>({listed.to_encode, listed.found, shared}, quantizer);
}

}  // namespace compress_listed

// The same for weights without loss.
namespace compress_exponents {

using Arguments = CompressArguments;

template <class Arch, class Format, class T, CompressTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  compress::run<Arch, Format, T, kTile, true>(a);
}

}  // namespace compress_exponents

// The encoder for f64 in 48 KiB of shared memory, which holds the bodies of only half a chunk.
namespace compress_in_turns {

using Arguments = CompressArguments;

template <class Arch, class Format, class T, CompressTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  __shared__ compress::BatchShared<1> shared;
  if (compress::have_bricks_won(a)) return;
  if (threadIdx.x == 0) shared.batch = compress::draw_batch(a);
  __syncthreads();
  compress::BatchEncoder<Arch, T, kTile, false, kBufferTurns>(a.array, a.state->found, shared).encode_in_turns();
}

}  // namespace compress_in_turns
}  // namespace kernlet::kernels
