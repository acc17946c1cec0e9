#include "loader/elf_section.hpp"

#include <elf.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <vector>

#include "core/base/error.hpp"
#include "core/base/text.hpp"

namespace kernlet {
namespace {

#if defined(__aarch64__)
constexpr int kThisMachine = EM_AARCH64;
#else
constexpr int kThisMachine = EM_X86_64;
#endif

constexpr uint64_t kLargestSection = 65536;

class ElfFile {
 public:
  explicit ElfFile(int descriptor) : descriptor_(descriptor) {
    struct stat status = {};
    if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) fail(KL_NO_BACKEND, "it is not a regular file");
    size_ = static_cast<uint64_t>(status.st_size);
  }

  [[nodiscard]] uint64_t size() const { return size_; }

  void require(uint64_t offset, uint64_t bytes) const {
    if (offset > size_ || bytes > size_ - offset) fail(KL_NO_BACKEND, "the file is cut short at {} bytes", size_);
  }

  template <class T>
  [[nodiscard]] std::vector<T> read(uint64_t offset, uint64_t count) const {
    const uint64_t bytes = count * sizeof(T);
    require(offset, bytes);
    std::vector<T> items(count);
    if (pread(descriptor_, items.data(), bytes, static_cast<off_t>(offset)) != static_cast<ssize_t>(bytes)) {
      fail(KL_NO_BACKEND, "it cannot be read: {}", system_message(errno));
    }
    return items;
  }

  [[nodiscard]] std::string text_of(const Elf64_Shdr& section) const {
    const auto bytes = read<char>(section.sh_offset, std::min(section.sh_size, kLargestSection));
    return {bytes.begin(), bytes.end()};
  }

 private:
  int descriptor_;
  uint64_t size_ = 0;
};

Elf64_Ehdr read_header(const ElfFile& file) {
  const auto magic = file.read<char>(0, std::min<uint64_t>(file.size(), SELFMAG));
  if (!std::equal(magic.begin(), magic.end(), ELFMAG)) fail(KL_NO_BACKEND, "it is not a shared library");
  const Elf64_Ehdr header = file.read<Elf64_Ehdr>(0, 1).front();
  if (header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_machine != kThisMachine) {
    fail(KL_NO_BACKEND, "it was built for another kind of processor");
  }
  if (header.e_type != ET_DYN) fail(KL_NO_BACKEND, "it is not a shared library");
  return header;
}

}  // namespace

std::string read_elf_section(int descriptor, std::string_view name) {
  const ElfFile file(descriptor);
  const Elf64_Ehdr header = read_header(file);
  for (const auto& segment : file.read<Elf64_Phdr>(header.e_phoff, header.e_phnum)) {
    file.require(segment.p_offset, segment.p_filesz);
  }
  const auto sections = file.read<Elf64_Shdr>(header.e_shoff, header.e_shnum);
  if (header.e_shstrndx >= sections.size()) return "";
  const std::string names = file.text_of(sections[header.e_shstrndx]);
  for (const auto& section : sections) {
    if (section.sh_name < names.size() && name == &names[section.sh_name]) return file.text_of(section);
  }
  return "";
}

}  // namespace kernlet
