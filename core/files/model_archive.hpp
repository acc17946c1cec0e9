// A model's file or folder, compressed without loss. docs/reference/stream-format.md specifies the records.
#pragma once

#include <functional>

#include "core/files/byte_streams.hpp"

namespace kernlet::files {

// Whether the path is a folder, a safetensors file or a GGUF file.
bool is_model(const std::string& path);
bool is_model_archive(Source& source);

struct ArchiveTotals {
  int64_t files = 0;
  int64_t bytes = 0;
  int64_t archive_bytes = 0;
};

// Both call `advance` with the bytes that they have read since. Each stream is decoded again before it is written.
ArchiveTotals write_model_archive(kl_context* context, const std::string& input, const std::string& output,
                                  bool replace, const std::function<void(int64_t)>& advance);
// Without an output it only checks the archive.
ArchiveTotals read_model_archive(kl_context* context, Source& source, const std::optional<std::string>& output,
                                 bool replace, const std::function<void(int64_t)>& advance);

// The bytes of the files that an archive of this path would hold.
int64_t model_bytes(const std::string& path);

}  // namespace kernlet::files
