#include "loader/library_section.hpp"

#ifdef _WIN32
#include <windows.h>
#else
#include <elf.h>
#endif

#include <cstring>
#include <vector>

#include "core/base/error.hpp"
#include "core/base/system.hpp"
#include "core/base/text.hpp"

namespace kernlet {
namespace {

constexpr uint64_t kLargestSection = 65536;

class LibraryFile {
 public:
  explicit LibraryFile(const Descriptor& descriptor) : descriptor_(descriptor) {
    const system::FileStatus status = system::status_of(descriptor);
    if (status.kind != system::FileKind::kRegular) fail(KL_NO_BACKEND, "it is not a regular file");
    size_ = static_cast<uint64_t>(status.size);
  }

  void require(uint64_t offset, uint64_t bytes) const {
    if (offset > size_ || bytes > size_ - offset) fail(KL_NO_BACKEND, "the file is cut short at {} bytes", size_);
  }

  template <class T>
  [[nodiscard]] std::vector<T> read(uint64_t offset, uint64_t count) const {
    const uint64_t bytes = count * sizeof(T);
    require(offset, bytes);
    std::vector<T> items(count);
    if (system::read_some(descriptor_, items.data(), bytes, static_cast<int64_t>(offset)) !=
        static_cast<int64_t>(bytes))
      fail(KL_NO_BACKEND, "it cannot be read: {}", system_message(errno));
    return items;
  }

  [[nodiscard]] std::string text_at(uint64_t offset, uint64_t bytes) const {
    const auto text = read<char>(offset, std::min(bytes, kLargestSection));
    return {text.begin(), text.end()};
  }

  // A file that is cut within the magic passes, so that it is then called cut.
  [[nodiscard]] bool may_start_with(std::string_view magic) const {
    return magic.starts_with(text_at(0, std::min<uint64_t>(size_, magic.size())));
  }

 private:
  const Descriptor& descriptor_;
  uint64_t size_ = 0;
};

void require_library(bool is_one) {
  if (!is_one) fail(KL_NO_BACKEND, "it is not a shared library");
}

void require_this_processor(bool matches) {
  if (!matches) fail(KL_NO_BACKEND, "it was built for another kind of processor");
}

}  // namespace

#ifdef _WIN32

std::string read_library_section(const Descriptor& library, std::string_view name) {
  const LibraryFile file(library);
  require_library(file.may_start_with("MZ"));
  const uint64_t start = static_cast<uint32_t>(file.read<IMAGE_DOS_HEADER>(0, 1).front().e_lfanew);
  const IMAGE_NT_HEADERS64 headers = file.read<IMAGE_NT_HEADERS64>(start, 1).front();
  require_library(headers.Signature == IMAGE_NT_SIGNATURE &&
                  (headers.FileHeader.Characteristics & IMAGE_FILE_DLL) != 0);
  require_this_processor(headers.FileHeader.Machine == IMAGE_FILE_MACHINE_AMD64);
  const uint64_t table = start + offsetof(IMAGE_NT_HEADERS64, OptionalHeader) + headers.FileHeader.SizeOfOptionalHeader;
  std::string text;
  for (const auto& section : file.read<IMAGE_SECTION_HEADER>(table, headers.FileHeader.NumberOfSections)) {
    file.require(section.PointerToRawData, section.SizeOfRawData);
    const auto* own = reinterpret_cast<const char*>(section.Name);
    if (name == std::string_view(own, strnlen(own, sizeof(section.Name))))
      text = file.text_at(section.PointerToRawData, section.SizeOfRawData);
  }
  return text;
}

#else

std::string read_library_section(const Descriptor& library, std::string_view name) {
#if defined(__aarch64__)
  constexpr int kThisMachine = EM_AARCH64;
#else
  constexpr int kThisMachine = EM_X86_64;
#endif
  const LibraryFile file(library);
  require_library(file.may_start_with(ELFMAG));
  const Elf64_Ehdr header = file.read<Elf64_Ehdr>(0, 1).front();
  require_this_processor(header.e_ident[EI_CLASS] == ELFCLASS64 && header.e_machine == kThisMachine);
  require_library(header.e_type == ET_DYN);
  for (const auto& segment : file.read<Elf64_Phdr>(header.e_phoff, header.e_phnum)) {
    file.require(segment.p_offset, segment.p_filesz);
  }
  const auto sections = file.read<Elf64_Shdr>(header.e_shoff, header.e_shnum);
  if (header.e_shstrndx >= sections.size()) return "";
  const auto text_of = [&](const Elf64_Shdr& section) { return file.text_at(section.sh_offset, section.sh_size); };
  const std::string names = text_of(sections[header.e_shstrndx]);
  for (const auto& section : sections) {
    if (section.sh_name < names.size() && name == &names[section.sh_name]) return text_of(section);
  }
  return "";
}

#endif

}  // namespace kernlet
