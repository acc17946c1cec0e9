// A folder that appears whole or not at all.
#pragma once

#include <map>
#include <memory>

#include "core/files/output_file.hpp"

namespace kernlet::files {

class OutputFolder {
 public:
  // Throws at once if the path exists and may not be replaced. Only a model's folder of plain files ever may be.
  OutputFolder(const std::string& path, bool replace);

  OutputFile& add(const std::string& name);
  void commit();

 private:
  void check_place() const;

  std::string path_;
  bool replace_;
  std::map<std::string, std::unique_ptr<OutputFile>> files_;
};

}  // namespace kernlet::files
