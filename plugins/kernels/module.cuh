// Turns a row into a kernel. The build writes each module's source (see plugins/Modules.cmake), which includes the
// recipe's traits, the family's vocabulary, the headers of its own kernels and this file, and has a line for each row.
//
// A kernel's header defines, in the namespace kernlet::kernels::FUNCTION, the type `Arguments` and the function
// `run<Arch, Format, T, kTile>(const Arguments&)`. A tile has `threads()` and `blocks_per_sm`.
#pragma once

// Before Volta, a thread copies the arguments if their address is taken.
#if __CUDA_ARCH__ >= 700
#define KL_IN_PLACE __grid_constant__
#else
#define KL_IN_PLACE
#endif

#define KL_DEFINE_KERNEL(name, function, decoder, type, tile)                                                        \
  extern "C" __global__ void __launch_bounds__(kernlet::recipe::tile.threads(), kernlet::recipe::tile.blocks_per_sm) \
      name(const KL_IN_PLACE kernlet::kernels::function::Arguments arguments) {                                      \
    using namespace kernlet::recipe;                                                                                 \
    kernlet::kernels::function::run<Arch, decoder, type, tile>(arguments);                                           \
  }
