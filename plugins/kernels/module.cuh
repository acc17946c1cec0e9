// Turns a recipe into the kernels of one module. A module's whole source is
//   #define KL_BUILD_<module> ~, KL_DEFINE_KERNEL
//   #include "plugin-smXX/traits.hpp"
//   #include "plugins/kernels/module.cuh"
//   #include "plugin-smXX/recipe.def"
#pragma once

#include "plugins/families/compress/kernels/compress.cuh"
#include "plugins/families/compress/kernels/decompress.cuh"
#include "plugins/families/compress/kernels/summarize.cuh"
#include "plugins/families/matmul/kernels/few_outliers.cuh"
#include "plugins/families/matmul/kernels/few_rows.cuh"
#include "plugins/families/matmul/kernels/general.cuh"
#include "plugins/families/matmul/kernels/outliers.cuh"
#include "plugins/families/matmul/kernels/prepare.cuh"
#include "plugins/families/matmul/kernels/warp_slabs.cuh"
#include "plugins/families/matmul/kernels/warp_tiles.cuh"
#include "plugins/families/optimize/kernels/step.cuh"
#include "plugins/families/quantize/kernels/dequantize.cuh"
#include "plugins/families/quantize/kernels/dequantize_reordered.cuh"
#include "plugins/families/quantize/kernels/dequantize_values.cuh"
#include "plugins/families/quantize/kernels/find_largest.cuh"
#include "plugins/families/quantize/kernels/nest_scales.cuh"
#include "plugins/families/quantize/kernels/quantize.cuh"
#include "plugins/families/quantize/kernels/quantize_blocks.cuh"
#include "plugins/families/quantize/kernels/set_table.cuh"
#include "plugins/families/quantize/kernels/sum_scales.cuh"
#include "plugins/families/sparse/kernels/attention.cuh"
#include "plugins/families/sparse/kernels/prepare.cuh"
#include "plugins/families/sparse/kernels/sddmm_vectors.cuh"
#include "plugins/families/sparse/kernels/softmax.cuh"
#include "plugins/families/sparse/kernels/spmm_vectors.cuh"
#include "plugins/families/sparse/kernels/warp_tiles.cuh"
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
