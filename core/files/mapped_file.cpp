#include "core/files/mapped_file.hpp"

#include <chrono>
#include <thread>

#include "core/base/text.hpp"
#include "core/files/inputs.hpp"

namespace kernlet::files {
namespace {

// A file's time advances in ticks of up to 10 ms. A write in the same tick as the last would not show.
void wait_out_tick(int64_t modified) {
  constexpr std::chrono::milliseconds kTick(10);
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  const std::chrono::nanoseconds written(modified);
  if (written > now - kTick && written <= now) std::this_thread::sleep_for(written + kTick - now);
}

}  // namespace

// It keeps no descriptor, since a model may have more shards than a process has descriptors.
struct MappedFile::Mapping {
  std::shared_ptr<void> memory;
  Input input;
};

MappedFile::MappedFile(const std::string& path, std::string_view contents)
    : path_(std::make_shared<const std::string>(path)), text_(contents) {}

MappedFile::MappedFile(const std::string& path) : MappedFile(path, "") {
  const Descriptor file = system::open_file(path, system::Access::kReadAtOnce);
  const system::FileStatus status = system::status_of(file);
  if (status.kind == system::FileKind::kUnknown) refuse("cannot open it: {}", system_message(errno));
  if (status.kind == system::FileKind::kFolder) refuse("it is a folder; name a file");
  if (status.kind != system::FileKind::kRegular) refuse("it is a pipe or a device; save it to a file first");
  const auto size = static_cast<size_t>(status.size);
  const Input input{path, system::absolute_path(path), status};
  note_input(input);
  if (size == 0) return;
  wait_out_tick(status.modified);
  const std::shared_ptr<void> memory = system::map_file(file, size);
  if (!memory) refuse("cannot read it: {}", system_message(errno));
  text_ = {static_cast<const char*>(memory.get()), size};
  mapping_ = std::make_shared<const Mapping>(Mapping{memory, input});
}

bool MappedFile::holds(std::span<const std::byte> part) const {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(part.data()) - reinterpret_cast<uintptr_t>(text_.data());
  return offset < text_.size() && part.size() <= text_.size() - offset;
}

void MappedFile::require_unchanged() const {
  if (mapping_) mapping_->input.require_unchanged();
}

void MappedFile::read(std::span<const std::byte> part, std::byte* to) const {
  const bool is_mapped = mapping_ && holds(part);
  const Descriptor file =
      is_mapped ? system::open_file(mapping_->input.absolute_path, system::Access::kReadAtOnce) : Descriptor();
  if (is_mapped) require_unchanged();
  // Once its path names another file, only the mapping still reaches this one.
  if (!is_mapped || system::status_of(file).identity != mapping_->input.status.identity) {
    std::copy(part.begin(), part.end(), to);
    return;
  }
  for (size_t done = 0; done < part.size();) {
    const int64_t got = system::read_some(file, to + done, part.size() - done, &part[done] - bytes().data());
    if (got == 0) refuse("it was cut short while it was open");
    if (got < 0 && errno != EINTR) refuse("cannot read it: {}", system_message(errno));
    done += std::max<int64_t>(got, 0);
  }
  require_unchanged();
}

bool has_suffix(std::string_view path, std::string_view suffix) { return lower_case(path).ends_with(suffix); }

}  // namespace kernlet::files
