#include "core/files/model_archive.hpp"

#include <filesystem>

#include "core/base/system.hpp"
#include "core/client/compression.hpp"
#include "core/client/stream_bytes.hpp"
#include "core/files/folder.hpp"
#include "core/files/gguf.hpp"
#include "core/files/output_folder.hpp"
#include "core/files/safetensors.hpp"

namespace kernlet::files {
namespace {

constexpr u32 kArchiveMagic = 0x4D4C4B89;  // 0x89, then "KLM".
constexpr u32 kArchiveVersion = 1;
constexpr int64_t kSegmentBytes = 16 << 20;
constexpr int64_t kLongestRecord = 2 * kSegmentBytes;
constexpr size_t kSmallestStream = 1024;  // A smaller tensor would gain less than its record and header take.

struct ArchiveRecord {
  enum Kind : u8 { kFile, kFolder, kBytes, kStream, kEnd };

  u32 kind;
  u32 length;
  u32 checksum;

  // A stream checks itself, so only its header counts.
  static ArchiveRecord of(u32 kind, std::span<const std::byte> payload, u32 number) {
    ArchiveRecord record{kind, static_cast<u32>(payload.size()), 0};
    u32 position = 0;
    for (const u32 word : {record.kind, record.length, number})
      record.checksum += compressed::checksum_term(word, position++);
    const size_t covered =
        kind == kStream ? std::min<size_t>(payload.size(), compressed::Header::kFixedBytes) : payload.size();
    for (size_t at = 0; at < covered; at += sizeof(u32))
      record.checksum += compressed::checksum_term(compressed::read_at<u32>(payload, at), position++);
    return record;
  }
};

bool is_folder(const std::string& path) { return system::status_of(path).kind == system::FileKind::kFolder; }

// Visits what a folder holds, by its path inside. Links are followed, as a cache of models needs.
void walk(
    const std::string& root, const std::string& inside,
    const std::function<void(const std::string&, const system::FileStatus&)>& visit) {  // NOLINT(misc-no-recursion)
  constexpr int kDeepest = 32;
  if (std::ranges::count(inside, '/') > kDeepest)
    refuse_path(root, "its folders are over {} deep, or a link in it leads back up", kDeepest);
  for (const std::string& name : names_in(formatted("{}/{}", root, inside))) {
    if (name == "." || name == "..") continue;
    const system::FileStatus status = system::status_of(formatted("{}/{}{}", root, inside, name));
    if (status.kind != system::FileKind::kFolder && status.kind != system::FileKind::kRegular)
      refuse_path(root, "{}{} is no file or folder, or is a link that leads nowhere", inside, name);
    visit(inside + name, status);
    if (status.kind == system::FileKind::kFolder) walk(root, formatted("{}{}/", inside, name), visit);
  }
}

bool is_plain_path(std::string_view name) {
  const std::string padded = formatted("/{}/", name);
  return name.find_first_of(std::string_view("\\:\0", 3)) == std::string_view::npos &&
         std::ranges::none_of(std::array{"//", "/./", "/../"},
                              [&](const char* part) { return padded.find(part) != std::string::npos; });
}

// The tensors of floats, in the order of their bytes. A file that is no sound checkpoint has none, and is stored as it
// is.
std::vector<std::pair<std::span<const std::byte>, int32_t>> float_tensors(const MappedFile& file) {
  std::vector<std::pair<std::span<const std::byte>, int32_t>> found;
  try {
    if (!is_gguf(file) && !is_safetensors(file)) return found;
    for (const auto& [name, tensor] : (is_gguf(file) ? read_gguf(file) : read_safetensors(file)).tensors) {
      const int32_t dtype =
          tensor.type == "F8_E4M3" ? KL_F8_E4M3 : (tensor.type == "F8_E5M2" ? KL_F8_E5M2 : dtype_of(tensor.type));
      if (is_compressible(dtype) && tensor.bytes.size() >= kSmallestStream && file.holds(tensor.bytes))
        found.emplace_back(tensor.bytes, dtype);
    }
  } catch (const Error& error) {
    if (error.status() != KL_BAD_DATA && error.status() != KL_UNSUPPORTED) throw;
  }
  std::ranges::sort(found, {}, [](const auto& each) { return each.first.data(); });
  return found;
}

class ArchiveWriter {
 public:
  ArchiveWriter(kl_context* context, const std::string& output, bool replace,
                const std::function<void(int64_t)>& advance)
      : context_(context), sink_(output, replace), advance_(advance) {
    put(std::as_bytes(std::span<const u32>(std::array{kArchiveMagic, kArchiveVersion})));
  }

  void add(u32 kind, std::span<const std::byte> payload) {
    const ArchiveRecord record = ArchiveRecord::of(kind, payload, records_++);
    put(std::as_bytes(std::span(&record, 1)));
    put(payload);
  }

  void add_file(const std::string& path, const std::string& name) {
    add(ArchiveRecord::kFile, std::as_bytes(std::span(name)));
    const MappedFile file(path);
    const std::byte* done = file.bytes().data();
    for (const auto& [bytes, dtype] : float_tensors(file)) {
      if (bytes.data() < done) continue;
      add_part(file, {done, bytes.data()}, 0);
      add_part(file, bytes, dtype);
      done = bytes.data() + bytes.size();
    }
    add_part(file, {done, file.bytes().data() + file.bytes().size()}, 0);
    ++totals_.files;
  }

  ArchiveTotals commit() {
    add(ArchiveRecord::kEnd, {});
    sink_.commit();
    return totals_;
  }

 private:
  void put(std::span<const std::byte> bytes) {
    sink_.append(bytes);
    totals_.archive_bytes += std::ssize(bytes);
  }

  void add_part(const MappedFile& file, std::span<const std::byte> part, int32_t dtype) {
    for (; !part.empty(); part = part.subspan(values_.size())) {
      values_.resize(std::min<int64_t>(std::ssize(part), kSegmentBytes));
      file.read(part.first(values_.size()), values_.data());
      const std::span stream = dtype != 0 ? compressed_values(dtype) : std::span<std::byte>();
      const bool gains = !stream.empty() && stream.size() < values_.size();
      add(gains ? ArchiveRecord::kStream : ArchiveRecord::kBytes, gains ? stream : std::span(values_));
      totals_.bytes += std::ssize(values_);
      advance_(std::ssize(values_));
    }
  }

  // Weights of 32 bits gain too little from bricks to be worth their time.
  std::span<std::byte> compressed_values(int32_t dtype) {
    kl_tensor x = host_tensor(values_.data(), dtype, {std::ssize(values_) / element_bytes(dtype)});
    room_.resize(worst_size(x));
    const std::span stream =
        compress_into(context_, x, compress_options(0, element_bytes(dtype) <= 2 ? KL_COMPRESS_HIGH : 0), room_);
    decoded_.resize(values_.size());
    x.data = decoded_.data();
    kl::check(decompress_into(context_, byte_tensor(stream), x));
    if (std::memcmp(decoded_.data(), values_.data(), values_.size()) != 0)
      fail(KL_INTERNAL, "a tensor did not come back as it was");
    return stream;
  }

  kl_context* context_;
  Sink sink_;
  const std::function<void(int64_t)>& advance_;
  ArchiveTotals totals_;
  u32 records_ = 0;
  Bytes values_;
  Bytes room_;
  Bytes decoded_;
};

// The files of an archive on their way to the output. A folder is built beside its place, and moved there at the end.
class Unpacking {
 public:
  Unpacking(const Source& source, const std::optional<std::string>& output, bool replace)
      : source_(source), output_(output.value_or("")), writes_(output.has_value()), replace_(replace) {}

  void begin(u32 kind, const std::string& name, bool is_first) {
    if (is_first != name.empty() || (!is_first && (!is_folder_ || !is_plain_path(name))))
      source_.refuse("it holds a path that is not allowed");
    if (is_first) is_folder_ = kind == ArchiveRecord::kFolder;
    has_file_ = kind == ArchiveRecord::kFile;
    if (!writes_) return;
    close_file();
    if (!is_folder_) {
      file_.emplace(output_, replace_);
    } else if (is_first) {
      while (output_.size() > 1 && output_.ends_with('/')) output_.pop_back();
      std::error_code error;
      if (output_ == "-" || (std::filesystem::exists(path_of(output_), error) &&
                             !(is_folder(output_) && std::filesystem::is_empty(path_of(output_), error))))
        fail(KL_INVALID, "{}: the archive holds a folder, so name a new or empty one", output_);
      folder_.emplace(output_, output_);
      make_folder(inside(""));
    } else if (has_file_) {
      file_.emplace(inside(name), false);
    } else {
      make_folder(inside(name));
    }
  }

  void append(std::span<const std::byte> bytes) {
    if (!has_file_) source_.refuse("it holds bytes of no file");
    if (file_) file_->append(bytes);
  }

  void commit() {
    close_file();
    std::error_code error;
    if (folder_) std::filesystem::rename(path_of(inside("")), path_of(output_), error);
    if (error) refuse_output(output_, error.value());
  }

 private:
  static std::filesystem::path path_of(const std::string& path) { return std::u8string(path.begin(), path.end()); }
  [[nodiscard]] std::string inside(const std::string& name) const {
    return folder_ ? folder_->path() + "/model/" + name : name;
  }

  void make_folder(const std::string& path) const {
    std::error_code error;
    if (std::filesystem::create_directory(path_of(path), error); error) refuse_output(output_, error.value());
  }
  void close_file() {
    if (file_) file_->commit();
    file_.reset();
  }

  const Source& source_;
  std::string output_;
  bool writes_;
  bool replace_;
  bool is_folder_ = false;
  bool has_file_ = false;
  std::optional<Scaffold> folder_;
  std::optional<Sink> file_;
};

}  // namespace

bool is_model(const std::string& path) {
  const system::FileKind kind = path == "-" ? system::FileKind::kStream : system::status_of(path).kind;
  if (kind != system::FileKind::kRegular) return kind == system::FileKind::kFolder;
  const MappedFile file(path);
  // Raw values may begin as a safetensors file does, but then hardly ever with a length that fits.
  return is_gguf(file) || (is_safetensors(file) && compressed::read_at<u64>(file.bytes(), 0) < file.bytes().size());
}

bool is_model_archive(Source& source) {
  const std::span start = source.peek(sizeof(u32));
  return start.size() == sizeof(u32) && compressed::read_at<u32>(start, 0) == kArchiveMagic;
}

int64_t model_bytes(const std::string& path) {
  int64_t bytes = is_folder(path) ? 0 : system::status_of(path).size;
  if (is_folder(path))
    walk(path, "", [&](const std::string&, const system::FileStatus& status) {
      bytes += status.kind == system::FileKind::kRegular ? status.size : 0;
    });
  return bytes;
}

ArchiveTotals write_model_archive(kl_context* context, const std::string& input, const std::string& output,
                                  bool replace, const std::function<void(int64_t)>& advance) {
  std::vector<std::pair<std::string, bool>> entries;  // Listed first, since the output may be in the folder.
  if (is_folder(input)) {
    walk(input, "", [&](const std::string& name, const system::FileStatus& status) {
      if (!is_plain_path(name))
        refuse_path(input, "the name {} has a colon or a backslash, which not every system allows", name);
      entries.emplace_back(name, status.kind == system::FileKind::kFolder);
    });
  }
  ArchiveWriter writer(context, output, replace, advance);
  is_folder(input) ? writer.add(ArchiveRecord::kFolder, {}) : writer.add_file(input, "");
  for (const auto& [name, is_subfolder] : entries)
    is_subfolder ? writer.add(ArchiveRecord::kFolder, std::as_bytes(std::span(name)))
                 : writer.add_file(formatted("{}/{}", input, name), name);
  return writer.commit();
}

ArchiveTotals read_model_archive(kl_context* context, Source& source, const std::optional<std::string>& output,
                                 bool replace, const std::function<void(int64_t)>& advance) {
  ArchiveTotals totals;
  const auto take = [&](int64_t count) {
    Bytes bytes = source.read_up_to(count);
    totals.archive_bytes += std::ssize(bytes);
    if (std::ssize(bytes) < count) source.refuse("it is cut short after {} bytes", totals.archive_bytes);
    advance(count);
    return bytes;
  };
  if (const u32 version = compressed::read_at<u32>(take(2 * sizeof(u32)), sizeof(u32)); version != kArchiveVersion)
    fail(KL_UNSUPPORTED, "{}: it is an archive of version {}, and this release reads {}; install a newer kernlet",
         source.name(), version, kArchiveVersion);
  Unpacking files(source, output, replace);
  Bytes values;
  for (u32 number = 0;; ++number) {
    const int64_t start = totals.archive_bytes;
    const auto require = [&](bool is_sound) {
      if (!is_sound) source.refuse("it is damaged in the record at byte {}", start);
    };
    const auto record = compressed::read_at<ArchiveRecord>(take(sizeof(ArchiveRecord)), 0);
    require(record.kind <= (number == 0 ? ArchiveRecord::kFolder : ArchiveRecord::kEnd) &&
            record.length <= kLongestRecord);
    const Bytes payload = take(record.length);
    require(ArchiveRecord::of(record.kind, payload, number).checksum == record.checksum);
    if (record.kind == ArchiveRecord::kEnd) break;
    if (record.kind <= ArchiveRecord::kFolder) {
      files.begin(record.kind, {reinterpret_cast<const char*>(payload.data()), payload.size()}, number == 0);
      totals.files += record.kind == ArchiveRecord::kFile ? 1 : 0;
      continue;
    }
    if (record.kind == ArchiveRecord::kStream) {
      auto info = sized<kl_compressed_info>();
      require(kl_compressed_describe(payload.data(), payload.size(), &info) == KL_OK &&
              info.stream_bytes == payload.size() &&
              element_count(info.view) * element_bytes(info.view.dtype) <= kSegmentBytes);
      values.resize(element_count(info.view) * element_bytes(info.view.dtype));
      info.view.data = values.data();
      const kl_status status = decompress_into(context, byte_tensor(payload), info.view);
      require(status != KL_BAD_DATA);
      kl::check(status);
    }
    const Bytes& bytes = record.kind == ArchiveRecord::kStream ? values : payload;
    files.append(bytes);
    totals.bytes += std::ssize(bytes);
  }
  if (!source.peek(1).empty()) source.refuse("it goes on after its archive ends at byte {}", totals.archive_bytes);
  files.commit();
  return totals;
}

}  // namespace kernlet::files
