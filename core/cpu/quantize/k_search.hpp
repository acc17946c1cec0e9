// Encoders for GGUF's K-quants, which search for the scales of least squared error.
#pragma once

#include "core/formats/gguf_k.hpp"

namespace kernlet::cpu {

using SuperBlock = RunValues[gguf::kSuperBlockRuns];

// A faulty block decodes to NaN.
void search_block(gguf::Q4K format, const SuperBlock& values, bool faulty, u8* block);
void search_block(gguf::Q5K format, const SuperBlock& values, bool faulty, u8* block);
void search_block(gguf::Q6K format, const SuperBlock& values, bool faulty, u8* block);

}  // namespace kernlet::cpu
