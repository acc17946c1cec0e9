// The operations that write a stream. They share its chunks or bricks out among threads.
#include <mutex>

#include "core/base/tensors.hpp"
#include "core/cpu/compress/bricks.hpp"
#include "core/cpu/thread_pool.hpp"
#include "core/cpu/variants/variant.hpp"
#include "plugins/families/compress/operations.hpp"

namespace kernlet::cpu {
namespace {

using namespace compressed;

constexpr int64_t kChunksOfThread = 32;  // The chunks that a thread compresses in one round.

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

// The chunks or bricks of a job.
struct Units {
  int64_t first;
  int64_t count;
  int64_t slots;
  int64_t slot_bytes;
  int64_t in_task;

  explicit Units(const Job& job) {
    const auto& options = job.options<op::Compress>();
    const kl_tensor& x = job[op::Compress::kX];
    int64_t most_bytes = 0;
    if (options.method == Method::kBricks) {
      const BrickGrid grid = options.header(Method::kBricks).grid();
      first = grid.brick(options.bricks, 0).number;
      count = options.bricks.size();
      in_task = 1;
      most_bytes = most_brick_bytes(grid.brick_values(), x.dtype);
    } else {
      first = job.axis(op::Compress::kValues).first / kChunkLength;
      count = chunk_count(x.shape[0]);
      in_task = kChunksInTask;
      most_bytes = most_chunk_bytes(std::min<int64_t>(x.shape[0], kChunkLength), x.dtype) + kChunkOverrun;
    }
    slots = std::min<int64_t>(count, kChunksOfThread / kChunksInTask * in_task * job.threads);
    slot_bytes = round_up<int64_t>(int64_t{sizeof(Slot)} + most_bytes, 64);
  }
};

bool have_bricks_won(const Job& job, const kl_tensor& contest) {
  return contest.dtype != 0 && load<Contest>(bytes_of(contest)).have_bricks_won(job.options<op::OnStream>().handicap());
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

uint64_t compress_scratch(const Job& job) {
  const Units units(job);
  return units.slots * units.slot_bytes;
}

void compress_by_chunks(const Job& job) {
  using Op = op::Compress;
  if (have_bricks_won(job, job[Op::kContest])) return;
  const Op::Options& options = job.options<Op>();
  const kl_tensor& x = job[Op::kX];
  const kl_tensor& index = job[Op::kIndex];
  const kl_tensor& chunks = job[Op::kChunks];
  const ErrorBound bound{bound_of(job, job[Op::kBound]), options.fill, options.method == Method::kExponents};
  const Units units(job);
  int64_t total = units.first == 0 ? 0 : load<int64_t>(bytes_of(job[Op::kChunkBytes]));
  const int64_t skipped = options.has_own_chunks ? total : 0;
  store(bytes_of(job[Op::kChunkBytes]), total);
  const auto slot = [&](int64_t i) {
    return static_cast<Slot*>(advance(job.call().scratch.data, i * units.slot_bytes));
  };
  std::optional<BrickCodec> bricks;
  if (options.method == Method::kBricks) bricks.emplace(job, options.header(Method::kBricks), units.count);

  // A count for the contest may end at any round, so its rounds are short.
  const bool counts = job[Op::kContest].dtype != 0 && chunks.shape[0] == 0;
  const int64_t round = counts ? std::min(units.slots, units.count / 16 + job.threads) : units.slots;
  for (int64_t first = 0; first < units.count && !have_bricks_won(job, job[Op::kContest]); first += round) {
    const int64_t count = std::min(round, units.count - first);
    parallel_for_workers(job.threads, count, units.in_task, [&](int worker, int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        u8* const to = reinterpret_cast<u8*>(slot(i) + 1);
        slot(i)->bytes = bricks ? bricks->encode(worker, bricks->grid().brick(options.bricks, first + i),
                                                 {bytes_of(x), options.pitches}, bound, to)
                                : job.variant->codec.encode(chunk_of(x, first + i), bound, units.first + first + i, to);
      }
    });
    for (int64_t i = 0; i < count; ++i) {
      slot(i)->start = total - skipped;
      total += slot(i)->bytes;
      if (index.dtype != 0) store(bytes_of(index) + (first + i) * kIndexEntryBytes, total);
    }
    store(bytes_of(job[Op::kChunkBytes]), total);
    parallel_for(job.threads, count, kChunksOfThread, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end && slot(i)->start + slot(i)->bytes <= chunks.shape[0]; ++i) {
        std::memcpy(bytes_of(chunks) + slot(i)->start, slot(i) + 1, slot(i)->bytes);
      }
    });
  }
}

void finish_stream_reference(const Job& job) {
  using Op = op::FinishStream;
  const Op::Options& options = job.options<Op>();
  const kl_tensor& place = job[Op::kHeader];
  const kl_tensor& contest = job[Op::kContest];
  const bool has_bricks = have_bricks_won(job, contest);
  Header header = options.header(contest.dtype == 0 || has_bricks ? options.method : Method::kFast);
  const u64 chunk_bytes = header.count() == 0 ? 0 : load<u64>(bytes_of(has_bricks ? contest : job[Op::kChunkBytes]));
  with_ieee_arithmetic([&] { finish(header, bound_of(job, job[Op::kBound]), options.fill, chunk_bytes); });
  if (place.dtype != 0) std::memcpy(place.data, &header, header.bytes());
  store(bytes_of(job[Op::kSize]), header.stream_bytes);
  const auto bytes = static_cast<int64_t>(header.stream_bytes);
  if (bytes > options.capacity) job.report(kNoRoom, bytes - 1);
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
Kernels kernels_of<op::CompressExponents>() {
  return kernels_of<op::Compress>();
}

template <>
Kernels kernels_of<op::CompressBricks>() {
  return kernels_of<op::Compress>();
}

template <>
Kernels kernels_of<op::CompressMany>() {
  return {};
}

}  // namespace kernlet::cpu
