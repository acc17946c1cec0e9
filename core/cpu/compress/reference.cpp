#include "core/cpu/compress/chunk_kernel.hpp"
#include "core/cpu/vector/scalar.hpp"

namespace kernlet::cpu {

void summarize_reference(const Job& job) { summarize_by_chunks(job, ChunkKernel<ScalarVectors>::kCodec); }
void compress_reference(const Job& job) { compress_by_chunks(job, ChunkKernel<ScalarVectors>::kCodec); }
void decompress_reference(const Job& job) { decompress_by_chunks(job, ChunkKernel<ScalarVectors>::kCodec); }

}  // namespace kernlet::cpu
