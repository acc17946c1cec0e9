#include "core/files/gzip.hpp"

#include <charconv>

#include "core/base/system.hpp"

namespace kernlet::files {

std::string gunzip(const MappedFile& file) {
  // A copy of zlib in every download would serve few, and nearly every Linux has one.
  const std::unique_ptr<void, void (*)(void*)> zlib(system::open_library("libz.so.1"), system::close_library);
  if (!zlib) file.refuse("it is compressed, and this system has no zlib; gunzip unpacks it");
  const auto function = [&]<class Signature>(const char* name) {
    return reinterpret_cast<Signature*>(system::symbol_in(zlib.get(), name));
  };
  const std::unique_ptr<void, int (*)(void*)> packed(
      function.operator()<void*(const char*, const char*)>("gzopen")(file.path().c_str(), "rbe"),
      function.operator()<int(void*)>("gzclose"));
  if (!packed) file.refuse("cannot open it: {}", system_message(errno));

  constexpr unsigned kStep = 1 << 20;
  const auto read = function.operator()<int(void*, void*, unsigned)>("gzread");
  std::string text;
  for (int got = 1; got > 0;) {
    const size_t before = text.size();
    text.resize(before + kStep);
    got = read(packed.get(), text.data() + before, kStep);
    text.resize(before + std::max(got, 0));
  }
  int error = 0;
  const std::string_view reason = function.operator()<const char*(void*, int*)>("gzerror")(packed.get(), &error);
  if (error != 0)
    file.refuse("its gzip data is damaged: {}",
                reason.substr(reason.starts_with(file.path()) ? file.path().size() + 2 : 0));
  return text;
}

std::vector<TarMember> tar_members(const MappedFile& archive) {
  // A header is a block with the name at 0, the size in octal at 124, the kind at 156 and "ustar" at 257.
  constexpr size_t kBlock = 512;
  std::vector<TarMember> members;
  for (std::string_view rest = archive.text(); rest.size() >= kBlock && rest.substr(257).starts_with("ustar");) {
    const std::string_view path = rest.substr(0, std::min<size_t>(rest.find('\0'), 100));
    uint64_t size = 0;
    const bool has_size = std::from_chars(&rest[124], &rest[136], size, 8).ec == std::errc();
    if (!has_size || size > rest.size() - kBlock) archive.refuse("its tar archive is damaged or cut short");
    if (rest[156] == '0' || rest[156] == '\0')
      members.push_back({path.substr(path.rfind('/') + 1), rest.substr(kBlock, size)});
    rest.remove_prefix(std::min<size_t>(kBlock + (size + kBlock - 1) / kBlock * kBlock, rest.size()));
  }
  return members;
}

}  // namespace kernlet::files
