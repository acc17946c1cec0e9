// A model's files, which appear in their folder all together or not at all.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "core/files/output_file.hpp"

namespace kernlet::files {

constexpr const char* kConfigName = "config.json";

// The name of a shard, counted from 0, as transformers gives it.
std::string shard_name(size_t number, size_t count);

// A hidden folder, removed with whatever it holds at the end.
class Scaffold {
 public:
  // In the folder that holds `neighbour`. Failures name `output`.
  Scaffold(const std::string& neighbour, const std::string& output);
  Scaffold(const Scaffold&) = delete;
  Scaffold& operator=(const Scaffold&) = delete;
  ~Scaffold();

  [[nodiscard]] const std::string& path() const { return path_; }
  void keep() { path_.clear(); }

 private:
  std::string path_;
};

// In a folder that exists, it replaces the files of the same names and removes the earlier model's shards and index.
// The folder itself, and all else in it, stays as it is.
class OutputFolder {
 public:
  // Throws at once if the folder holds anything, unless `replace` is set and it is a model's.
  OutputFolder(const std::string& path, bool replace);

  // The file may be written until the next call. A new one has at most `permissions`.
  OutputFile& add(const std::string& name, unsigned permissions);
  void commit();

 private:
  void check_place() const;
  void check_replaceable(const std::string& name) const;
  void close_files();
  void move_into_folder();

  std::string path_;
  bool replace_;
  bool exists_ = false;
  std::string neighbour_;  // A path on the file system that the files are bound for.
  std::vector<std::string> names_;
  // Open files have no name, so a kill leaves nothing. They move to `staged_` at the end, or when they are too many.
  std::map<std::string, std::unique_ptr<OutputFile>> open_;
  std::optional<Scaffold> staged_;
};

}  // namespace kernlet::files
