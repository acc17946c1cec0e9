#include "core/files/byte_streams.hpp"

#include "core/base/text.hpp"
#include "core/files/inputs.hpp"

namespace kernlet::files {
namespace {

constexpr int64_t kBlockBytes = 1 << 20;

void write_all(const std::string& name, const Descriptor& file, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const int64_t written = system::write_some(file, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) refuse_output(name, errno);
    bytes = bytes.subspan(std::max<int64_t>(written, 0));
  }
}

size_t read_all(const std::string& name, const Descriptor& file, std::span<std::byte> to) {
  size_t filled = 0;
  while (filled < to.size()) {
    const int64_t got = system::read_some(file, to.data() + filled, to.size() - filled);
    if (got == 0) break;
    if (got < 0 && errno != EINTR) refuse_path(name, "cannot read it: {}", system_message(errno));
    filled += std::max<int64_t>(got, 0);
  }
  return filled;
}

}  // namespace

Source::Source(const std::string& path)
    : name_(path == "-" ? "standard input" : path),
      file_(path == "-" ? system::standard_stream(STDIN_FILENO) : system::open_file(path, system::Access::kRead)) {
  const system::FileStatus status = system::status_of(file_);
  if (!file_.is_open() || status.kind == system::FileKind::kUnknown)
    refuse("cannot open it: {}", system_message(errno));
  if (status.kind == system::FileKind::kFolder) refuse("it is a folder; name a file");
  if (system::is_terminal(file_.number())) refuse("it is a terminal; name a file, or pipe the data in");
  if (status.kind != system::FileKind::kRegular) return;
  unread_ = std::max<int64_t>(status.size - lseek(file_.number(), 0, SEEK_CUR), 0);
  note_input({name_, path == "-" ? "" : system::absolute_path(path), status});
}

std::optional<int64_t> Source::remaining() const {
  return unread_ ? std::optional(*unread_ + std::ssize(peeked_)) : std::nullopt;
}

size_t Source::read_from_file(std::span<std::byte> to) {
  const size_t got = read_all(name_, file_, to);
  if (unread_) *unread_ -= static_cast<int64_t>(got);
  return got;
}

void Source::seek(int64_t distance) {
  distance -= std::ssize(peeked_);
  peeked_.clear();
  if (!unread_ || lseek(file_.number(), distance, SEEK_CUR) < 0) refuse("cannot move about in it");
  *unread_ -= distance;
}

std::span<const std::byte> Source::peek(size_t count) {
  if (const size_t held = peeked_.size(); held < count) {
    peeked_.resize(count);
    peeked_.resize(held + read_from_file(std::span(peeked_).subspan(held)));
  }
  return std::span(peeked_).first(std::min(count, peeked_.size()));
}

size_t Source::read(std::span<std::byte> to) {
  const auto held = std::min(std::ssize(to), std::ssize(peeked_));
  std::copy_n(peeked_.begin(), held, to.begin());
  peeked_.erase(peeked_.begin(), peeked_.begin() + held);
  return held + read_from_file(to.subspan(held));
}

int64_t Source::skip(int64_t count) {
  if (const auto left = remaining()) {
    count = std::min(count, *left);
    seek(count);
    return count;
  }
  Bytes block(std::min(count, kBlockBytes));
  int64_t skipped = 0;
  while (const size_t got = read(std::span(block).first(std::min(count - skipped, kBlockBytes))))
    skipped += static_cast<int64_t>(got);
  return skipped;
}

Bytes Source::read_up_to(int64_t count) {
  Bytes bytes;
  bytes.reserve(std::clamp<int64_t>(remaining().value_or(0), 0, count));
  for (size_t got = 1; got > 0 && std::ssize(bytes) < count;) {
    const size_t held = bytes.size();
    bytes.resize(std::min(count, std::ssize(bytes) + kBlockBytes));
    got = read(std::span(bytes).subspan(held));
    bytes.resize(held + got);
  }
  return bytes;
}

bool Sink::is_standard_output(const std::string& path) {
  return path == "-" || path == "/dev/stdout" || path == "/dev/fd/1" || path == "/proc/self/fd/1";
}

Sink::Sink(const std::string& path, bool replace) : name_(is_standard_output(path) ? "standard output" : path) {
  if (is_standard_output(path)) {
    pipe_ = system::standard_stream(STDOUT_FILENO);
  } else if (system::status_of(path).kind == system::FileKind::kStream) {
    pipe_ = system::open_file(path, system::Access::kWrite);
  } else {
    file_.emplace(path, replace);
    return;
  }
  if (!pipe_.is_open()) refuse_output(name_, errno);
  if (system::is_terminal(pipe_.number())) fail(KL_INVALID, "{}: it is a terminal; name a file, or redirect it", name_);
}

void Sink::append(std::span<const std::byte> bytes) {
  if (file_) {
    file_->write(written_, bytes);
  } else {
    write_all(name_, pipe_, bytes);
  }
  written_ += bytes.size();
}

void Sink::commit() {
  if (file_) {
    file_->commit();
  } else {
    require_inputs_unchanged();
  }
}

Spool::Spool(const std::string& folder) : name_("a temporary file in " + folder) {
  file_ = system::open_file(temporary_beside(folder + "/"), system::Access::kScratch);
  if (!file_.is_open()) refuse_output(name_, errno);
}

void Spool::append(std::span<const std::byte> bytes) { write_all(name_, file_, bytes); }

void Spool::empty_into(Sink& sink) {
  if (lseek(file_.number(), 0, SEEK_SET) != 0) refuse_output(name_, errno);
  Bytes block(kBlockBytes);
  while (const size_t got = read_all(name_, file_, block)) sink.append(std::span(block).first(got));
}

}  // namespace kernlet::files
