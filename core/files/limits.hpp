// What a file may claim. Each is far above any real model's, and a file past one is refused before it is read further.
#pragma once

#include <cstdint>

namespace kernlet::files {

constexpr uint64_t kLargestHeader = 100'000'000;  // In bytes. Also of a JSON file.
constexpr uint64_t kMostEntries = 1'000'000;      // Tensors, metadata entries, or members of a JSON object.
constexpr uint64_t kMostJsonValues = 16'000'000;
constexpr uint64_t kDeepestNesting = 64;
constexpr uint64_t kMostShards = 10'000;

}  // namespace kernlet::files
