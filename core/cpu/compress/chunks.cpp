#include "core/cpu/compress/chunks.hpp"

#include <mutex>

#include "core/base/tensors.hpp"
#include "core/cpu/thread_pool.hpp"
#include "core/cpu/variants/variant.hpp"
#include "core/formats/poison.hpp"
#include "plugins/families/compress/operations.hpp"

namespace kernlet::cpu {
namespace {

using namespace compressed;

constexpr int64_t kChunksInTask = 4;
constexpr int64_t kChunksOfThread = 32;  // The chunks that a thread compresses in one round.

u8* bytes_of(const kl_tensor& tensor) { return static_cast<u8*>(tensor.data); }

ChunkValues chunk_of(const kl_tensor& x, int64_t index) {
  const int64_t first = index * kChunkLength;
  return {bytes_of(x) + first * element_bytes(x.dtype),
          static_cast<int>(std::min<int64_t>(x.shape[0] - first, kChunkLength)), x.dtype};
}

// The caller's thread may round in another way, or flush subnormals.
void with_ieee_arithmetic(const std::function<void()>& body) {
  parallel_for(1, 1, 1, [&](int64_t, int64_t) { body(); });
}

double bound_of(const Job& job, const kl_tensor& found) {
  return found.dtype != 0 ? load<double>(bytes_of(found)) : job.options<op::OnStream>().bound;
}

// A chunk waits in a slot of the scratch until those before it have their sizes. Its bytes follow this.
struct Slot {
  int64_t start;
  int64_t bytes;
};

int64_t slot_bytes(const kl_tensor& x) {
  return round_up<int64_t>(
      int64_t{sizeof(Slot)} + most_chunk_bytes(std::min<int64_t>(x.shape[0], kChunkLength), x.dtype) + kChunkOverrun,
      64);
}

int64_t slot_count(const Job& job) {
  return std::min<int64_t>(chunk_count(job[op::Compress::kX].shape[0]), kChunksOfThread * job.threads);
}

void summarize_by_chunks(const Job& job) {
  using Op = op::Summarize;
  const ChunkCodec& codec = job.variant->codec;
  const kl_tensor& x = job[Op::kX];
  auto& total = *static_cast<Summary*>(job[Op::kSummary].data);
  const Op::Options& options = job.options<Op>();
  std::mutex mutex;
  parallel_for(job.threads, chunk_count(x.shape[0]), kChunksOfThread, [&](int64_t begin, int64_t end) {
    Summary own{};
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      codec.summarize(chunk_of(x, chunk), fill_of_type(x.dtype, options.fill), options.of_rms, own);
    }
    const std::lock_guard lock(mutex);
    total.largest_key = std::max(total.largest_key, own.largest_key);
    total.complement_of_smallest_key = std::max(total.complement_of_smallest_key, own.complement_of_smallest_key);
    total.count += own.count;
    for (int limb = 0; limb < Summary::kLimbs; ++limb) total.squares[limb] += own.squares[limb];
  });
}

void find_bound_reference(const Job& job) {
  using Op = op::FindBound;
  const auto& summary = *static_cast<const Summary*>(job[Op::kSummary].data);
  const Op::Options& options = job.options<Op>();
  with_ieee_arithmetic([&] {
    store(bytes_of(job[Op::kBound]),
          options.of_rms ? summary.share_of_rms(options.bound) : summary.share_of_range(options.bound));
  });
}

uint64_t compress_scratch(const Job& job) { return slot_count(job) * slot_bytes(job[op::Compress::kX]); }

void compress_by_chunks(const Job& job) {
  using Op = op::Compress;
  const ChunkCodec& codec = job.variant->codec;
  const kl_tensor& x = job[Op::kX];
  const kl_tensor& index = job[Op::kIndex];
  const kl_tensor& chunks = job[Op::kChunks];
  const ErrorBound bound{bound_of(job, job[Op::kBound]), job.options<Op>().fill};
  int64_t total = job.axis(Op::kValues).first == 0 ? 0 : load<int64_t>(bytes_of(job[Op::kChunkBytes]));
  const int64_t skipped = job.options<Op>().has_own_chunks ? total : 0;
  const auto slot = [&](int64_t i) { return static_cast<Slot*>(advance(job.call().scratch.data, i * slot_bytes(x))); };

  for (int64_t first = 0, all = chunk_count(x.shape[0]); first < all; first += slot_count(job)) {
    const int64_t count = std::min(slot_count(job), all - first);
    parallel_for(job.threads, count, kChunksInTask, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        slot(i)->bytes =
            codec.encode(chunk_of(x, first + i), bound, job.axis(Op::kValues).first / kChunkLength + first + i,
                         reinterpret_cast<u8*>(slot(i) + 1));
      }
    });
    for (int64_t i = 0; i < count; ++i) {
      slot(i)->start = total - skipped;
      total += slot(i)->bytes;
      if (index.dtype != 0) store(bytes_of(index) + (first + i) * kIndexEntryBytes, total);
    }
    parallel_for(job.threads, count, kChunksOfThread, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end && slot(i)->start + slot(i)->bytes <= chunks.shape[0]; ++i) {
        std::memcpy(bytes_of(chunks) + slot(i)->start, slot(i) + 1, slot(i)->bytes);
      }
    });
  }
  store(bytes_of(job[Op::kChunkBytes]), total);
}

void finish_stream_reference(const Job& job) {
  using Op = op::FinishStream;
  const Op::Options& options = job.options<Op>();
  const kl_tensor& place = job[Op::kHeader];
  Header header = header_for(options.view.dtype, options.view.rank, options.view.shape);
  const u64 chunk_bytes = header.count() == 0 ? 0 : load<u64>(bytes_of(job[Op::kChunkBytes]));
  with_ieee_arithmetic([&] { finish(header, bound_of(job, job[Op::kBound]), options.fill, chunk_bytes); });
  if (place.dtype != 0) std::memcpy(place.data, &header, header.bytes());
  store(bytes_of(job[Op::kSize]), header.stream_bytes);
  const auto bytes = static_cast<int64_t>(header.stream_bytes);
  if (bytes > options.capacity) job.report(kNoRoom, bytes - 1);
}

void decompress_by_chunks(const Job& job) {
  using Op = op::Decompress;
  const ChunkCodec& codec = job.variant->codec;
  const kl_tensor& packed = job[Op::kStream];
  const kl_tensor& y = job[Op::kY];
  const Op::Options& options = job.options<Op>();
  const int64_t first = job.axis(Op::kValues).first;
  const int64_t end = first + y.shape[0];
  Header header{};
  std::copy_n(bytes_of(packed), std::min<int64_t>(packed.shape[0], sizeof(header)), reinterpret_cast<u8*>(&header));
  Fault fault = header.check(options.capacity);
  if (fault == kSound &&
      !header.holds(y.dtype, first, y.shape[0], options.is_range ? -1 : element_count(options.view))) {
    fault = kOtherArray;
  }
  const auto spoil = [&](Fault cause, int64_t begin, int64_t stop) {
    job.report(cause, options.earlier_values + begin);
    for (int64_t i = begin; i < stop; ++i) store_poison(y.data, y.dtype, i - first);
  };
  if (fault != kSound) spoil(fault, first, end);
  if (fault != kSound || first == end) return;

  const int64_t first_chunk = first / kChunkLength;
  const bool is_in_parts = job[Op::kIndex].dtype != 0;
  const int64_t first_entry = is_in_parts ? std::max<int64_t>(first_chunk - 1, 0) : 0;
  const u8* index = is_in_parts ? bytes_of(job[Op::kIndex]) : bytes_of(packed) + header.bytes();
  const auto start_of = [&](int64_t chunk) {
    return chunk == 0 ? 0 : load<u64>(index + (chunk - 1 - first_entry) * kIndexEntryBytes);
  };
  const u64 all_chunks = header.stream_bytes - header.chunks_start();
  const u8* chunks = is_in_parts ? bytes_of(job[Op::kChunks]) : bytes_of(packed) + header.chunks_start();
  const u64 skipped = is_in_parts ? start_of(first_chunk) : 0;
  const u64 present = is_in_parts ? job[Op::kChunks].shape[0] : all_chunks;
  const int64_t size = element_bytes(y.dtype);

  const auto decode = [&](int64_t chunk) {
    const int64_t own_first = chunk * kChunkLength;
    const int count = static_cast<int>(std::min<int64_t>(header.count() - own_first, kChunkLength));
    const u64 start = start_of(chunk);
    const u64 stop = start_of(chunk + 1);
    if (!is_chunk_span(start, stop, count, y.dtype) || start < skipped || stop - skipped > present) return false;
    if (own_first + count == header.count() && stop != all_chunks) return false;
    const int64_t begin = std::max(first, own_first);
    const int64_t wanted = std::min(end, own_first + count) - begin;
    u8* const target = bytes_of(y) + (begin - first) * size;
    alignas(double) u8 whole[kChunkLength * sizeof(double)];
    const ChunkValues values{wanted == count ? target : whole, count, y.dtype};
    if (!codec.decode(chunks + (start - skipped), static_cast<int>(stop - start), header.step, chunk, values))
      return false;
    if (wanted != count) std::memcpy(target, whole + (begin - own_first) * size, wanted * size);
    return true;
  };
  parallel_for(job.threads, chunk_count(end) - first_chunk, kChunksInTask, [&](int64_t begin, int64_t stop) {
    for (int64_t chunk = first_chunk + begin; chunk < first_chunk + stop; ++chunk) {
      if (decode(chunk)) continue;
      spoil(kDamaged, std::max<int64_t>(first, chunk * kChunkLength),
            std::min<int64_t>(end, (chunk + 1) * kChunkLength));
    }
  });
}

}  // namespace

template <>
Kernels kernels_of<op::Summarize>() {
  return {.on_variant = summarize_by_chunks};
}

template <>
Kernels kernels_of<op::FindBound>() {
  return {.reference = find_bound_reference};
}

template <>
Kernels kernels_of<op::Compress>() {
  return {.on_variant = compress_by_chunks, .scratch = compress_scratch};
}

template <>
Kernels kernels_of<op::FinishStream>() {
  return {.reference = finish_stream_reference};
}

template <>
Kernels kernels_of<op::Decompress>() {
  return {.on_variant = decompress_by_chunks};
}

}  // namespace kernlet::cpu
