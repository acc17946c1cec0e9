// What the libFuzzer targets share. A file may be refused, and nothing worse may happen.
#pragma once

#include <cstdlib>

#include "core/files/checkpoint.hpp"
#include "core/files/sparse_file.hpp"

namespace kernlet::fuzz {

template <class Read>
int try_reading(const uint8_t* data, size_t size, const Read& read) {
  try {
    read(files::MappedFile("input", {reinterpret_cast<const char*>(data), size}));
  } catch (const Error& error) {
    if (error.status() != KL_BAD_DATA && error.status() != KL_UNSUPPORTED) throw;
  }
  return 0;
}

// Takes every tensor that can be taken. The core must accept what the reader hands out.
inline void use_every_tensor(const files::Checkpoint& checkpoint) {
  static const kl::Context kContext = create_context({.device = "cpu"});
  std::ignore = checkpoint.metadata_json(UINT64_MAX);
  for (const auto& [name, entry] : checkpoint.entries) {
    if (!entry.problem.empty()) continue;
    if (entry.is_quantized()) {
      dequantize_on_host(kContext.get(), checkpoint.load(entry).view, KL_F32);
      continue;
    }
    const files::PlainTensor tensor(name, checkpoint.stored(entry));
    const auto* bytes = static_cast<const std::byte*>(tensor.view().data);
    const std::span whole(bytes, element_count(tensor.view()) * element_bytes(tensor.view().dtype));
    if (!std::ranges::equal(whole, checkpoint.stored(entry).bytes)) std::abort();
  }
}

// The core must accept it, and find nothing left to sum.
inline void use_matrix(const files::SparseFile& matrix) {
  if (matrix.rows > 10'000) return;
  const HostSparse csr = matrix.csr();
  const kl_sparse a = csr.view();
  const kl_sparse_source source = source_of(&a);
  auto again = sized<kl_sparse>();
  if (kl_sparse_init(&source, &again) != KL_OK || again.indices.shape[0] != std::ssize(matrix.cells)) std::abort();
}

}  // namespace kernlet::fuzz

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);
