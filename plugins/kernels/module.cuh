// Turns a recipe into the kernels of one module. A module's whole source is
//   #define KL_BUILD_<module> ~, KL_DEFINE_KERNEL
//   #include "plugin-smXX/traits.hpp"
//   #include "plugins/kernels/module.cuh"
//   #include "plugin-smXX/recipe.def"
#pragma once

#include "plugins/kernels/compress/compress.cuh"
#include "plugins/kernels/compress/decompress.cuh"
#include "plugins/kernels/compress/summarize.cuh"
#include "plugins/kernels/matmul/few_outliers.cuh"
#include "plugins/kernels/matmul/few_rows.cuh"
#include "plugins/kernels/matmul/general.cuh"
#include "plugins/kernels/matmul/outliers.cuh"
#include "plugins/kernels/matmul/prepare.cuh"
#include "plugins/kernels/matmul/warp_slabs.cuh"
#include "plugins/kernels/matmul/warp_tiles.cuh"
#include "plugins/kernels/optimize/step.cuh"
#include "plugins/kernels/quantize/dequantize.cuh"
#include "plugins/kernels/quantize/dequantize_reordered.cuh"
#include "plugins/kernels/quantize/dequantize_values.cuh"
#include "plugins/kernels/quantize/find_largest.cuh"
#include "plugins/kernels/quantize/nest_scales.cuh"
#include "plugins/kernels/quantize/quantize.cuh"
#include "plugins/kernels/quantize/quantize_blocks.cuh"
#include "plugins/kernels/quantize/set_table.cuh"
#include "plugins/kernels/quantize/sum_scales.cuh"
#include "plugins/kernels/sparse/attention.cuh"
#include "plugins/kernels/sparse/prepare.cuh"
#include "plugins/kernels/sparse/sddmm_vectors.cuh"
#include "plugins/kernels/sparse/softmax.cuh"
#include "plugins/kernels/sparse/spmm_vectors.cuh"
#include "plugins/kernels/sparse/warp_tiles.cuh"
#include "plugins/kernels/vocabulary.hpp"

// Before Volta, a thread copies the arguments if their address is taken.
#if __CUDA_ARCH__ >= 700
#define KL_IN_PLACE __grid_constant__
#else
#define KL_IN_PLACE
#endif

#define KL_DEFINE_KERNEL(kernel, decoder, type, tile)                                                           \
  extern "C" __global__ void __launch_bounds__(kernlet::recipe::tile.threads(), kernlet::recipe::tile.resident) \
      kernel##_##decoder##_##type##_##tile(const KL_IN_PLACE kernlet::kernels::kernel::Arguments arguments) {   \
    using namespace kernlet::recipe;                                                                            \
    kernlet::kernels::kernel::run<Arch, decoder, type, tile>(arguments);                                        \
  }
#define KL_SKIP_KERNEL(kernel, decoder, type, tile)

// KL_BUILD_<module> expands to two arguments for the module being built, and stays one word for the others.
#define KL_SECOND(first, second, ...) second
#define KL_CHOOSE(...) KL_SECOND(__VA_ARGS__)
#define KL_ROW(module, kernel, decoder, type, tile) \
  KL_CHOOSE(KL_BUILD_##module, KL_SKIP_KERNEL, ~)(kernel, decoder, type, tile)
