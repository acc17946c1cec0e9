#include "core/files/output_folder.hpp"

#include "core/base/paths.hpp"
#include "core/base/system.hpp"
#include "core/files/folder.hpp"
#include "core/files/placing.hpp"

namespace kernlet::files {
namespace {

// A folder beside the output, removed with whatever it holds at the end.
class Scaffold {
 public:
  explicit Scaffold(const std::string& output) : path_(temporary_beside(output)) {
    if (!make_folder(path_)) refuse_output(output, errno);
  }
  Scaffold(const Scaffold&) = delete;
  Scaffold& operator=(const Scaffold&) = delete;
  ~Scaffold() {
    std::error_code ignored;
    fs::remove_all(path_from(path_), ignored);
  }

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  std::string path_;
};

}  // namespace

OutputFolder::OutputFolder(const std::string& path, bool replace) : path_(path), replace_(replace) {
  while (path_.size() > 1 && system::folder_length(path_) == path_.size()) path_.pop_back();
  if (std::error_code error; fs::is_directory(path_from(path_), error))
    path_ = path_text(fs::canonical(path_from(path_)));
  check_place();
  const Scaffold trial(path_);  // So that a place that cannot be written is found before the work is done.
}

void OutputFolder::check_place() const {
  std::error_code error;
  if (!exists(fs::symlink_status(path_from(path_), error))) return;
  if (!fs::is_directory(path_from(path_), error))
    fail(KL_INVALID, "{}: it is not a folder; name a folder to write", path_);
  const std::vector<std::string> names = names_in(path_);
  if (names.empty()) return;
  if (!replace_) refuse_output(path_, EEXIST);
  const auto is_folder = [&](const std::string& name) {
    return fs::is_directory(fs::symlink_status(path_from(path_in(path_, name)), error));
  };
  const auto is_weights = [](const std::string& name) { return name.ends_with(".safetensors"); };
  if (std::ranges::any_of(names, is_folder) || std::ranges::none_of(names, is_weights)) {
    fail(KL_INVALID, "{}: --force replaces only a folder that holds a model and no other folder; remove it yourself",
         path_);
  }
}

OutputFile& OutputFolder::add(const std::string& name) {
  return *(files_[name] = std::make_unique<OutputFile>(OutputFile::Unplaced{path_}));
}

void OutputFolder::commit() {
  for (const auto& [name, file] : files_) file->flush();
  const Scaffold made(path_);
  for (const auto& [name, file] : files_) file->commit_as(made.path() + "/" + name);
  check_place();
  if (move_folder(made.path(), path_)) return;
  if (!replace_ || errno != EEXIST) refuse_output(path_, errno);
  if (exchange_folders(made.path(), path_)) return;

  // Not every file system can exchange.
  const std::string old = temporary_beside(path_);
  if (!move_folder(path_, old)) refuse_output(path_, errno);
  if (!move_folder(made.path(), path_)) {
    const int error = errno;
    move_folder(old, path_);
    refuse_output(path_, error);
  }
  std::error_code ignored;
  fs::remove_all(path_from(old), ignored);
}

}  // namespace kernlet::files
