#include "core/files/stream_segments.hpp"

#include "core/base/system.hpp"

namespace kernlet::files {
namespace {

using namespace compressed;

std::string spool_folder(const std::string& path, bool is_file) {
  if (is_file) return folder_of(path);
  for (const char* variable : {"TMPDIR", "TEMP"}) {
    if (std::string chosen = system::environment(variable); !chosen.empty()) return chosen;
  }
  return "/tmp";
}

kl_compressed_info describe_source(Source& source) {
  const std::span start = source.peek(KL_LARGEST_STREAM_HEADER);
  const int64_t available =
      start.size() < KL_LARGEST_STREAM_HEADER ? std::ssize(start) : source.remaining().value_or(INT64_MAX);
  auto info = sized<kl_compressed_info>();
  if (const kl_status status = kl_compressed_describe(start.data(), available, &info); status != KL_OK) {
    constexpr std::string_view kSubject = "the input";
    const std::string_view message = kl_last_error();
    fail(status, "{}: it{}", source.name(), message.substr(message.find(kSubject) + kSubject.size()));
  }
  return info;
}

}  // namespace

SegmentWriter::SegmentWriter(const std::string& path, bool replace, int32_t dtype, const std::optional<Shape>& shape)
    : sink_(path, replace),
      header_(shape ? header_for(dtype, static_cast<int>(shape->size()), shape->data())
                    : header_for(dtype, 1, Shape{0}.data())),
      is_shape_known_(shape.has_value()) {
  if (sink_.file() == nullptr || !shape) spool_.emplace(spool_folder(path, sink_.file() != nullptr));
}

void SegmentWriter::append(std::span<std::byte> segment) {
  const auto own = read_at<Header>(segment, 0);
  const std::span chunks = segment.subspan(own.chunks_start());
  const u64 earlier = index_.empty() ? 0 : index_.back();
  u64 start = 0;
  for (i64 number = 0; number < chunk_count(own.count()); ++number) {
    renumber_chunk(chunks.subspan(start), number, std::ssize(index_));
    start = read_at<u64>(segment, own.bytes() + number * kIndexEntryBytes);
    index_.push_back(earlier + start);
  }
  header_.set_method(own.method());
  header_.bound = own.bound;
  header_.step = own.step;
  header_.fill = own.fill;
  count_ += own.count();
  if (spool_) {
    spool_->append(chunks);
  } else {
    sink_.file()->write(header_.chunks_start() + earlier, chunks);
  }
}

int64_t SegmentWriter::commit() {
  if (!is_shape_known_) header_.shape[0] = count_;
  header_.stream_bytes = header_.chunks_start() + (index_.empty() ? 0 : index_.back());
  sink_.append(sealed(header_));
  sink_.append(std::as_bytes(std::span(index_)));
  if (spool_) spool_->empty_into(sink_);
  sink_.commit();
  return static_cast<int64_t>(header_.stream_bytes);
}

bool is_compressed(Source& source) {
  const std::span start = source.peek(sizeof(kMagic));
  return start.size() == sizeof(kMagic) && read_at<u32>(start, 0) == kMagic;
}

SegmentReader::SegmentReader(Source& source)
    : source_(source), info_(describe_source(source)), header_(read_at<Header>(source.peek(sizeof(Header)), 0)) {
  if (const auto bytes = source.remaining(); bytes && static_cast<u64>(*bytes) > info_.stream_bytes) {
    source.refuse("it has {} bytes, and its stream ends after {}", *bytes, info_.stream_bytes);
  }
}

Bytes SegmentReader::read_whole() {
  Bytes bytes = source_.read_up_to(static_cast<int64_t>(info_.stream_bytes));
  position_ = std::ssize(bytes);
  read(0, 0, kChunkLength, {});
  return bytes;
}

void SegmentReader::refuse_cut() const {
  source_.refuse("it is cut short: it has {} of its {} bytes", position_, info_.stream_bytes);
}

void SegmentReader::take(std::span<std::byte> to) {
  const size_t got = source_.read(to);
  position_ += static_cast<int64_t>(got);
  if (got < to.size()) refuse_cut();
}

void SegmentReader::skip_to(int64_t position) {
  position_ += source_.skip(position - position_);
  if (position_ < position) refuse_cut();
}

void SegmentReader::read(int64_t first, int64_t end, int64_t segment_length,
                         const std::function<void(int64_t, std::span<const std::byte>)>& visit) {
  if (header_.has_bricks() && first != end) source_.refuse("its bricks cannot be read in segments");
  const i64 first_chunk = first / kChunkLength;
  const i64 end_chunk = first == end ? first_chunk : chunk_count(end);
  const i64 first_entry = std::max<i64>(first_chunk - 1, 0);
  skip_to(std::max<int64_t>(header_.bytes() + first_entry * kIndexEntryBytes, position_));
  const Bytes index = source_.read_up_to((end_chunk - first_entry) * kIndexEntryBytes);
  position_ += std::ssize(index);
  if (position_ < header_.bytes() + end_chunk * kIndexEntryBytes) refuse_cut();

  const auto start_of = [&](i64 chunk) {
    return chunk == 0 ? 0 : read_at<u64>(index, (chunk - 1 - first_entry) * kIndexEntryBytes);
  };
  const u64 all_chunks = header_.stream_bytes - header_.chunks_start();
  for (i64 chunk = first_chunk; chunk < end_chunk; ++chunk) {
    const i64 later_values = header_.count() - chunk * kChunkLength;
    const u64 stop = start_of(chunk + 1);
    if (!is_chunk_span(start_of(chunk), stop, static_cast<int>(std::min(later_values, kChunkLength)),
                       header_.dtype()) ||
        (later_values <= kChunkLength ? stop != all_chunks : stop > all_chunks)) {
      source_.refuse("it is damaged where its index points to element {}", chunk * kChunkLength);
    }
  }

  Bytes segment;
  for (i64 chunk = first_chunk; chunk < end_chunk; chunk += segment_length / kChunkLength) {
    const i64 count = std::min(end_chunk - chunk, segment_length / kChunkLength);
    Header own = header_;
    own.flags = 0;
    own.rank = 1;
    own.shape[0] = std::min(count * kChunkLength, header_.count() - chunk * kChunkLength);
    own.stream_bytes = own.chunks_start() + (start_of(chunk + count) - start_of(chunk));
    segment.resize(own.stream_bytes);
    std::ranges::copy(sealed(own), segment.begin());
    const std::span chunks = std::span(segment).subspan(own.chunks_start());
    skip_to(static_cast<int64_t>(header_.chunks_start() + start_of(chunk)));
    take(chunks);
    for (i64 i = 0; i < count; ++i) {
      write_at<u64>(segment, own.bytes() + i * kIndexEntryBytes, start_of(chunk + i + 1) - start_of(chunk));
      renumber_chunk(chunks.subspan(start_of(chunk + i) - start_of(chunk)), chunk + i, i);
    }
    visit(chunk * kChunkLength, segment);
  }
  skip_to(static_cast<int64_t>(header_.stream_bytes));
  if (!source_.peek(1).empty()) source_.refuse("it goes on after its stream ends at byte {}", position_);
}

}  // namespace kernlet::files
