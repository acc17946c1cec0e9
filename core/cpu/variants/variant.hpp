// The inner loops of the CPU's kernels, as one instruction set runs them. Each family's header describes its own.
#pragma once

#include "core/cpu/compress/bricks.hpp"
#include "core/cpu/compress/exponent_tiles.hpp"
#include "core/cpu/matmul/loops.hpp"
#include "core/cpu/optimize/loops.hpp"
#include "core/cpu/quantize/loops.hpp"
#include "core/cpu/sparse/loops.hpp"
#include "core/formats/search/lines.hpp"

namespace kernlet::cpu {

// The scalar variant has no encoders and no integer loops.
struct Variant {
  const char* name;
  InstructionSet needs;
  int lanes;  // A vector's lanes of f32.
  void (*widen)(const void* from, int dtype, i64 count, float* to);
  void (*narrow)(const float* from, i64 count, void* to, int dtype);
  ExpandRuns expand;
  BlockEncoder (*encoder_for)(int format, bool is_input);
  search::Loops search;
  FloatLoops floats;
  const IntegerLoops* (*integer_loops_for)(int format);
  ChunkCodec codec;
  BrickLoops bricks;
  SparseLoops<float> sparse_floats;
  SparseLoops<double> sparse_doubles;
  StepBlock step_block;
};

extern const Variant kScalarVariant;
extern const Variant kAvx2Variant;
extern const Variant kAvx512Variant;
extern const Variant kNeonVariant;
extern const Variant kNeonDotVariant;

}  // namespace kernlet::cpu
