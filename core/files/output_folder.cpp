#include "core/files/output_folder.hpp"

#include <set>

#include "core/base/paths.hpp"
#include "core/files/folder.hpp"
#include "core/files/inputs.hpp"
#include "core/files/placing.hpp"

namespace kernlet::files {
namespace {

// Whether a conversion writes its weights, or their index, under such a name.
bool is_name_of_weights(const std::string& name) {
  std::string form = name;
  std::ranges::replace_if(form, [](char each) { return each >= '0' && each <= '9'; }, '0');
  return form == "model-00000-of-00000.safetensors" || name == shard_name(0, 1) ||
         name == formatted("model{}", kIndexSuffix);
}

}  // namespace

std::string shard_name(size_t number, size_t count) {
  return count == 1 ? "model.safetensors" : formatted("model-{:05}-of-{:05}.safetensors", number + 1, count);
}

Scaffold::Scaffold(const std::string& neighbour, const std::string& output) : path_(temporary_beside(neighbour)) {
  if (!make_folder(path_)) refuse_output(output, errno);
}

Scaffold::~Scaffold() {
  std::error_code ignored;
  if (!path_.empty()) fs::remove_all(path_from(path_), ignored);
}

OutputFolder::OutputFolder(const std::string& path, bool replace) : path_(path), replace_(replace) {
  while (path_.size() > 1 && system::folder_length(path_) == path_.size()) path_.pop_back();
  exists_ = is_taken(path_);
  neighbour_ = exists_ ? path_in(path_, kConfigName) : path_;
  if (exists_) check_place();
  const Scaffold trial(neighbour_, path_);  // So that a place that cannot be written is found before the work is done.
}

void OutputFolder::check_place() const {
  if (system::status_of(path_).kind != system::FileKind::kFolder)
    fail(KL_INVALID, "{}: it is not a folder; name a folder to write", path_);
  const std::vector<std::string> names = names_in(path_);
  if (names.empty()) return;
  if (!replace_) refuse_output(path_, EEXIST);
  if (std::ranges::none_of(names, [](const std::string& name) { return has_suffix(name, ".safetensors"); }))
    fail(KL_INVALID, "{}: --force replaces only a folder that holds a model; name a new or an empty one", path_);
  for (const std::string& name : names) {
    if (is_name_of_weights(name)) check_replaceable(name);
  }
}

void OutputFolder::check_replaceable(const std::string& name) const {
  const std::string path = path_in(path_, name);
  if (!is_taken(path)) return;
  if (!replace_) refuse_output(path, EEXIST);
  const system::FileKind kind = system::status_of(path).kind;
  if (kind != system::FileKind::kRegular && kind != system::FileKind::kUnknown)
    fail(KL_INVALID, "{}: it is not a regular file, and the output has one of that name", path);
  require_no_input_at(path);
}

OutputFile& OutputFolder::add(const std::string& name, unsigned permissions) {
  check_replaceable(name);
  if (open_.size() >= most_open_files() / 2) close_files();
  names_.push_back(name);
  const OutputFile::Unplaced place{path_in(path_, name), neighbour_, permissions};
  return *(open_[name] = std::make_unique<OutputFile>(place));
}

void OutputFolder::close_files() {
  for (const auto& [name, file] : open_) file->flush();
  const Scaffold& staged = staged_ ? *staged_ : staged_.emplace(neighbour_, path_);
  for (const auto& [name, file] : open_) file->move_to(path_in(staged.path(), name));
  open_.clear();
}

void OutputFolder::commit() {
  close_files();
  require_inputs_unchanged();
  if (exists_) {
    move_into_folder();
  } else if (staged_ && !move_folder(staged_->path(), path_)) {
    refuse_output(path_, errno);
  }
}

// The old files go aside before any new one comes, and all moves are undone if one fails. The config is the first to
// go and the last to come, so that what a kill leaves is never taken for a model.
void OutputFolder::move_into_folder() {
  std::set<std::string> replaced(names_.begin(), names_.end());
  for (const std::string& name : names_in(path_)) {
    if (replace_ && is_name_of_weights(name)) replaced.insert(name);
  }
  std::vector<std::string> leaving(replaced.begin(), replaced.end());
  std::ranges::stable_partition(leaving, [](const std::string& name) { return name == kConfigName; });
  std::ranges::stable_partition(names_, [](const std::string& name) { return name != kConfigName; });

  Scaffold aside(neighbour_, path_);
  std::vector<std::pair<std::string, std::string>> moves;
  for (const std::string& name : leaving) {
    check_replaceable(name);
    if (is_taken(path_in(path_, name))) moves.emplace_back(path_in(path_, name), path_in(aside.path(), name));
  }
  for (const std::string& name : names_) {
    if (staged_) moves.emplace_back(path_in(staged_->path(), name), path_in(path_, name));
  }
  for (size_t done = 0; done < moves.size(); ++done) {
    if (move_file(moves[done].first, moves[done].second, true)) continue;
    const int error = errno;
    while (done-- > 0) {
      if (!move_file(moves[done].second, moves[done].first, true)) aside.keep();
    }
    refuse_output(path_, error);
  }
}

}  // namespace kernlet::files
