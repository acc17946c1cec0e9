#if defined(__x86_64__)
#include "core/cpu/vector/avx2.hpp"

#include "core/cpu/compress/chunks.hpp"

KL_BEGIN_AVX2
#include "core/cpu/compress/chunk_kernel.hpp"
KL_END_AVX2

namespace kernlet::cpu {

void summarize_avx2(const Job& job) { summarize_by_chunks(job, ChunkKernel<Avx2Vectors>::kCodec); }
void compress_avx2(const Job& job) { compress_by_chunks(job, ChunkKernel<Avx2Vectors>::kCodec); }
void decompress_avx2(const Job& job) { decompress_by_chunks(job, ChunkKernel<Avx2Vectors>::kCodec); }

}  // namespace kernlet::cpu
#endif
