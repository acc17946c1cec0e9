// Decodes a selection, sharing the chunks or bricks around it out among threads.
#include "core/base/tensors.hpp"
#include "core/cpu/compress/bricks.hpp"
#include "core/cpu/thread_pool.hpp"
#include "core/cpu/variants/variant.hpp"
#include "core/formats/poison.hpp"
#include "plugins/families/compress/operations.hpp"

namespace kernlet::cpu {
namespace {

using namespace compressed;

// A job on the CPU is never given a part of a box of bricks, or pitches.
class StreamDecoder {
 public:
  using Op = op::Decompress;

  StreamDecoder(const Job& job, const Header& header)
      : job_(job),
        request_(job.options<Op>()),
        header_(header),
        y_(job[Op::kY]),
        all_bytes_(header.stream_bytes - header.chunks_start()) {
    const bool is_in_parts = job[Op::kIndex].dtype != 0;
    first_entry_ = std::max<int64_t>(request_.first_chunk - 1, 0);
    index_ = is_in_parts ? bytes_of(job[Op::kIndex]) : bytes_of(job[Op::kStream]) + header.bytes();
    chunks_ = is_in_parts ? bytes_of(job[Op::kChunks]) : bytes_of(job[Op::kStream]) + header.chunks_start();
    skipped_ = start_of(request_.first_chunk);
    present_ = is_in_parts ? job[Op::kChunks].shape[0] : all_bytes_;
  }

  void decode_chunks() const {
    const int64_t first = request_.first_flat_chunk();
    parallel_for(job_.threads, request_.flat_chunks(), kChunksInTask, [&](int64_t begin, int64_t end) {
      for (int64_t chunk = first + begin; chunk < first + end; ++chunk) decode_chunk(chunk);
    });
  }

  void decode_bricks() const {
    const BrickBox box = header_.grid().around(request_.wanted);
    BrickCodec codec(job_, header_, box.size());
    const BrickGrid& grid = codec.grid();
    parallel_for_workers(job_.threads, box.size(), 1, [&](int worker, int64_t index, int64_t) {
      const Brick brick = grid.brick(box, index);
      const std::span<const u8> bytes = bytes_of_unit(
          brick.number, grid.count(), [&](u64 start, u64 end) { return is_brick_span(start, end, grid, y_.dtype); });
      if (bytes.empty() || !codec.decode(worker, brick, bytes, request_.wanted, bytes_of(y_)))
        for_each_row(grid, brick, [&](int, int, i64 first, int count) { spoil(first, count); });
    });
  }

 private:
  [[nodiscard]] u64 start_of(int64_t chunk) const {
    return chunk == 0 ? 0 : load<u64>(index_ + (chunk - 1 - first_entry_) * kIndexEntryBytes);
  }

  // None unless the index gives it a possible span in the bytes at hand.
  template <class IsSpan>
  [[nodiscard]] std::span<const u8> bytes_of_unit(int64_t number, int64_t count, const IsSpan& is_span) const {
    const u64 start = start_of(number);
    const u64 end = start_of(number + 1);
    if (!is_span(start, end) || start < skipped_ || end - skipped_ > present_ ||
        (number == count - 1 && end != all_bytes_))
      return {};
    return {chunks_ + (start - skipped_), end - start};
  }

  void decode_chunk(int64_t chunk) const {
    const int64_t first = chunk * kChunkLength;
    const int count = static_cast<int>(std::min<int64_t>(header_.count() - first, kChunkLength));
    const int64_t size = element_bytes(y_.dtype);
    Selection::Run last{-1, 0};
    request_.wanted.for_each_run(first, count, [&](i64, Selection::Run run) { last = run; });
    if (last.place < 0) return;
    const std::span<const u8> bytes = bytes_of_unit(chunk, chunk_count(header_.count()), [&](u64 start, u64 end) {
      return is_chunk_span(start, end, count, y_.dtype);
    });
    alignas(double) u8 whole[kChunkLength * sizeof(double)];
    const ChunkValues values{last.length == count ? bytes_of(y_) + last.place * size : whole, count, y_.dtype};
    if (bytes.empty() ||
        !job_.variant->codec.decode(bytes.data(), static_cast<int>(bytes.size()), header_, chunk, values)) {
      spoil(first, count);
    } else if (last.length != count) {
      request_.wanted.for_each_run(first, count, [&](i64 offset, Selection::Run run) {
        std::memcpy(bytes_of(y_) + run.place * size, whole + offset * size, run.length * size);
      });
    }
  }

  void spoil(int64_t first, int count) const {
    request_.wanted.for_each_run(first, count, [&](i64 offset, Selection::Run run) {
      job_.report(kDamaged, request_.earlier_values + first + offset);
      for (int64_t i = 0; i < run.length; ++i) store_poison(y_.data, y_.dtype, run.place + i);
    });
  }

  const Job& job_;
  const Request& request_;
  const Header& header_;
  const kl_tensor& y_;
  u64 all_bytes_;
  int64_t first_entry_;
  const u8* index_;
  const u8* chunks_;
  u64 skipped_;
  u64 present_;
};

void decompress_by_chunks(const Job& job) {
  using Op = op::Decompress;
  const kl_tensor& packed = job[Op::kStream];
  const kl_tensor& y = job[Op::kY];
  const Request& request = job.options<Op>();
  Header header{};
  std::copy_n(bytes_of(packed), std::min<int64_t>(packed.shape[0], sizeof(header)), reinterpret_cast<u8*>(&header));
  Fault fault = header.check(request.capacity);
  if (fault == kSound && !header.holds(y.dtype, request.wanted, request.whole)) fault = kOtherArray;
  if (fault != kSound) {
    job.report(fault, request.earlier_values + request.wanted.begin());
    for (int64_t i = 0; i < y.shape[0]; ++i) store_poison(y.data, y.dtype, i);
  } else if (request.wanted.count > 0) {
    const StreamDecoder decoder(job, header);
    header.has_bricks() ? decoder.decode_bricks() : decoder.decode_chunks();
  }
}

}  // namespace

template <>
Kernels kernels_of<op::Decompress>() {
  return {.on_variant = decompress_by_chunks};
}

template <>
Kernels kernels_of<op::DecompressBox>() {
  return kernels_of<op::Decompress>();
}

template <>
Kernels kernels_of<op::DecompressMany>() {
  return {};
}

}  // namespace kernlet::cpu
