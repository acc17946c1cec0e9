// Tiles whose exponents are coded, as core/formats/compressed/exponents.hpp lays them out.
#pragma once

#include <optional>

#include "core/cpu/compress/chunks.hpp"

namespace kernlet::cpu {

// Nothing if such a tile does not suit the values. The encoder may write past the body's end.
std::optional<compressed::TileDescriptor> encode_exponents(const ChunkValues& tile, u8* body);

// Returns false if the body is malformed.
bool decode_exponents(const compressed::TileDescriptor& descriptor, const u8* body, const ChunkValues& tile);

}  // namespace kernlet::cpu
