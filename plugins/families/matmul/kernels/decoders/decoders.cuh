// A decoder for every format.
#pragma once

#include "plugins/families/matmul/kernels/decoders/bytes.cuh"
#include "plugins/families/matmul/kernels/decoders/gguf.cuh"
#include "plugins/families/matmul/kernels/decoders/nibbles.cuh"
#include "plugins/families/matmul/kernels/decoders/plain.cuh"
