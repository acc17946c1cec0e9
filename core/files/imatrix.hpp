// llama.cpp's importance files, as GGUF or in the older layout.
#pragma once

#include <map>
#include <vector>

#include "core/files/mapped_file.hpp"

namespace kernlet::files {

// By a GGUF tensor's name, the squares of each column's input, summed over the text. The experts of a stack follow one
// another. Each sum is finite and not negative, and only their ratios within a matrix count.
using Imatrix = std::map<std::string, std::vector<float>>;

Imatrix read_imatrix(const MappedFile& file);

}  // namespace kernlet::files
