// Edits a compressed stream's bytes in host memory, to cut it into parts or to join parts.
#pragma once

#include <cstring>
#include <span>

#include "core/formats/compressed/container.hpp"

namespace kernlet::compressed {

template <class T>
T read_at(std::span<const std::byte> bytes, size_t offset) {
  T value{};
  std::memcpy(&value, bytes.data() + offset, std::min(sizeof(T), bytes.size() - offset));
  return value;
}

template <class T>
void write_at(std::span<std::byte> bytes, size_t offset, const T& value) {
  std::memcpy(bytes.data() + offset, &value, sizeof(T));
}

// Sets its checksum, and gives its stored bytes.
inline std::span<const std::byte> sealed(Header& header) {
  header.checksum = header.computed_checksum();
  return std::as_bytes(std::span(&header, 1)).first(header.bytes());
}

// Gives a chunk another place in a stream. Any damage still shows.
inline void renumber_chunk(std::span<std::byte> chunk, i64 from, i64 to) {
  write_at<u32>(chunk, 0, read_at<u32>(chunk, 0) - chunk_number_term(from) + chunk_number_term(to));
}

}  // namespace kernlet::compressed
