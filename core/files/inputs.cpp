#include "core/files/inputs.hpp"

#include <atomic>
#include <map>

#include "core/base/paths.hpp"
#include "core/files/mapped_file.hpp"
#include "core/files/output_file.hpp"

namespace kernlet::files {
namespace {

constexpr unsigned kForOwner = 0700;
constexpr unsigned kOthersRead = 04;
constexpr unsigned kOthersEnter = 01;

struct InputRecord {
  bool is_kept = false;
  std::multimap<std::pair<uint64_t, uint64_t>, Input> by_identity;
  std::string converted_in_place;
};

InputRecord& input_record() {
  static InputRecord record;
  return record;
}

std::atomic<bool> has_lost_page = false;

bool are_in_one_folder(const std::string& first, const std::string& second) {
  return system::status_of(folder_of(first)).identity == system::status_of(folder_of(second)).identity;
}

// Whether the file, or a link on the way to it, is in the output's folder. A link elsewhere can go without harm.
bool is_reached_beside(const Input& input, const std::string& output) {
  constexpr int kMostLinks = 40;
  fs::path path = path_from(input.name);
  std::error_code error;
  for (int links = 0; !error && links < kMostLinks; ++links) {
    if (are_in_one_folder(path_text(path), output)) return true;
    path = path.parent_path() / fs::read_symlink(path, error);
  }
  return input.absolute_path.empty() || are_in_one_folder(input.absolute_path, output);
}

}  // namespace

void Input::require_unchanged() const {
  const system::FileStatus now = system::status_of(absolute_path);
  if (now.kind != system::FileKind::kRegular || now.identity != status.identity) return;
  if (now.size < status.size)
    refuse_path(name, "it was cut short while it was open, from {} bytes to {}", status.size, now.size);
  if (now.size != status.size || now.modified != status.modified) refuse_path(name, "it was changed while it was open");
}

void record_inputs() { input_record().is_kept = true; }

void note_input(const Input& input) {
  if (input_record().is_kept) input_record().by_identity.emplace(input.status.identity, input);
}

void note_lost_page() { has_lost_page = true; }

void require_inputs_unchanged() {
  for (const auto& [identity, input] : input_record().by_identity) input.require_unchanged();
  if (has_lost_page) fail(KL_BAD_DATA, "an input was cut short while it was open, or its disk failed");
}

void allow_in_place(const std::string& input, const std::string& output) {
  if (path_from(input).filename() == path_from(output).filename() && are_in_one_folder(input, output))
    input_record().converted_in_place = input;
}

void require_no_input_at(const std::string& output) {
  const system::FileStatus old = system::status_of(output);
  if (old.kind != system::FileKind::kRegular) return;
  for (auto [found, end] = input_record().by_identity.equal_range(old.identity); found != end; ++found) {
    const Input& input = found->second;
    if (input.name == input_record().converted_in_place || !is_reached_beside(input, output)) continue;
    fail(KL_INVALID, "{}: it is an input{}, and would be lost; name another output", output,
         input.name == output ? "" : formatted(" ({})", input.name));
  }
}

unsigned permissions_from(const std::string& input) {
  const unsigned permissions = system::status_of(input).permissions;
  std::error_code error;
  if (!fs::is_symlink(path_from(input), error)) return permissions | kForOwner;
  // A link may lead to another group's file, or into a folder that is closed to those who can see the link.
  if ((permissions & kOthersRead) == 0) return kForOwner;
  const fs::path home = fs::canonical(path_from(folder_of(input)), error);
  fs::path folder = fs::canonical(path_from(input), error).parent_path();
  for (; std::ranges::mismatch(folder, home).in1 != folder.end() && folder.has_relative_path();
       folder = folder.parent_path()) {
    if ((system::status_of(path_text(folder)).permissions & kOthersEnter) == 0) return kForOwner;
  }
  return permissions | kForOwner;
}

unsigned permissions_from_inputs() {
  unsigned permissions = kEveryPermission;
  for (const auto& [identity, input] : input_record().by_identity)
    permissions &= input.absolute_path.empty() ? kEveryPermission : permissions_from(input.name);
  return permissions;
}

}  // namespace kernlet::files
