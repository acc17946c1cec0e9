// What the host knows of each compress kernel.
#pragma once

#include "plugins/families/compress/kernels/arguments.hpp"
#include "plugins/families/compress/operations.hpp"
#include "plugins/host/recipe.hpp"

namespace kernlet::plugin {

struct CompressKernel : KernelInfo {
  kernels::CompressTile tile;
};

namespace describe {

KL_DESCRIBE(summarize, CompressKernel{kernel_of<Format, T>(op::Summarize::kName), kTile})
KL_DESCRIBE(find_bound, CompressKernel{kernel_of<Format, T>(op::FindBound::kName), kTile})
KL_DESCRIBE(start_chunks, CompressKernel{kernel_of<Format, T>(kHelper), kTile})
KL_DESCRIBE(compress,
            CompressKernel{kernel_of<Format, T>(op::Compress::kName, kernels::kBatchBufferBytes<T, kTile>), kTile})
KL_DESCRIBE(compress_in_turns,
            CompressKernel{
                kernel_of<Format, T>(op::Compress::kName, kernels::kBatchBufferBytes<T, kTile> / kernels::kBufferTurns),
                kTile})
KL_DESCRIBE(finish_stream, CompressKernel{kernel_of<Format, T>(op::FinishStream::kName), kTile})
KL_DESCRIBE(compress_exponents,
            CompressKernel{kernel_of<Format, T>(op::CompressExponents::kName, kernels::kBatchBufferBytes<T, kTile>),
                           kTile})
KL_DESCRIBE(compress_listed,
            CompressKernel{kernel_of<Format, T>(op::CompressMany::kName, kernels::kBatchBufferBytes<T, kTile>), kTile})
KL_DESCRIBE(decompress_box,
            CompressKernel{
                kernel_of<Format, T>(op::DecompressBox::kName, kTile.warps* kernels::TileLayout<T>::kRowsBytes), kTile})
KL_DESCRIBE(compress_bricks, CompressKernel{kernel_of<Format, T>(op::CompressBricks::kName), kTile})
KL_DESCRIBE(list_arrays, CompressKernel{kernel_of<Format, T>(kHelper), kTile})
KL_DESCRIBE(open_streams, CompressKernel{kernel_of<Format, T>(op::DecompressMany::kName), kTile})
KL_DESCRIBE(decompress,
            CompressKernel{kernel_of<Format, T>(op::Decompress::kName, kTile.warps* kernels::TileLayout<T>::kRowsBytes),
                           kTile})

}  // namespace describe
}  // namespace kernlet::plugin
