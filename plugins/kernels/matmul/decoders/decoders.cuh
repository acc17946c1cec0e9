// A decoder for every format.
#pragma once

#include "plugins/kernels/matmul/decoders/bytes.cuh"
#include "plugins/kernels/matmul/decoders/gguf.cuh"
#include "plugins/kernels/matmul/decoders/nibbles.cuh"
