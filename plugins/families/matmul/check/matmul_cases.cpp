// Matmul against float64, on shapes that leave every tile ragged.
#include <cmath>

#include "plugins/families/matmul/check/product.hpp"

namespace kernlet::check {
namespace {

struct MatmulCase {
  int64_t tokens;
  int64_t rows;
  int64_t columns;
  int32_t block_size = 64;
  bool nested = false;
  Place place = {};
  int64_t gap = 0;           // Between the rows of x, and of y.
  int32_t output_dtype = 0;  // 0: that of x. It is also the bias's type, and only these cases have one.
  float input_size = 1;
};

constexpr MatmulCase kMatmulCases[] = {
    {0, 5, 64},
    {3, 0, 64},
    {3, 5, 0, 64, false, {}, 0, KL_F32},
    {1, 1, 1, 64, false, {.exact = true}},
    {2, 63, 65, 64, true, {}, 3, KL_F16},
    {65, 37, 67, 32, false, {.on_host = true}, 1},
    {5, 65, 63, 4096, false, {.misaligned = true, .exact = true}, 0, KL_BF16},
    {3, 40, 512, 64, true, {.misaligned = true}},
    {1, 1, 64, 64, true, {.exact = true}},
    {1, 15, 32, 32, false, {.exact = true}},
    {8, 17, 96, 64, true, {.exact = true}, 8},
    {7, 131, 576, 64, true, {.exact = true}, 0, KL_F32},
    {9, 113, 576, 128, false, {.on_host = true}, 8, KL_BF16},
    {16, 100, 1024, 32, true, {}, 16, KL_F16},
    {17, 49, 7392, 64, false, {.exact = true}},
    {1, 333, 8256, 64, false, {}, 0, KL_F32},
    {3, 41, 8256, 64, true, {.exact = true}},
    {2, 85, 4160, 4096, true},
    {63, 70, 320, 256, false, {}, 0, KL_F32, 3000},
    {4, 4481, 192, 64, true, {.exact = true}},
    {13, 15001, 64, 64, false, {}, 0, KL_F32},
    {97, 8, 8, 64, false, {.exact = true}},
    {300, 264, 200, 32, false, {.exact = true}, 8, KL_F16},
    {257, 136, 1352, 64, false, {}, 8, KL_BF16},
    {4200, 72, 72, 64, false, {.exact = true}},
    {129, 391, 136, 128, false, {.exact = true}, 0, KL_F32},
};

void nf4_cases(Suite& suite, const Session& session, int32_t dtype) {
  for (const MatmulCase& each : kMatmulCases) {
    run_product_case(suite, session,
                     {.tokens = each.tokens,
                      .rows = each.rows,
                      .columns = each.columns,
                      .encoding = {"nf4", each.block_size, each.nested},
                      .dtype = dtype,
                      .place = each.place,
                      .gap = each.gap,
                      .output_dtype = each.output_dtype,
                      .input_size = each.input_size});
  }
}

// Makes the stored rows whole blocks.
ProductCase in_format(ProductCase each, const Encoding& encoding, int32_t dtype) {
  int64_t& length = (each.flags & KL_MATMUL_TRANSPOSE) != 0 ? each.rows : each.columns;
  length = round_up(length, format_named(encoding.format).column_multiple);
  each.encoding = encoding;
  each.dtype = dtype;
  return each;
}

void format_cases(Suite& suite, const Session& session) {
  // Their number is no multiple of three, so the types take turns.
  const ProductCase taking_turns[] = {
      {.tokens = 2, .rows = 3, .columns = 0, .output_dtype = KL_F32},
      {.tokens = 1, .rows = 1, .columns = 1, .place = {.exact = true}},
      {.tokens = 9, .rows = 131, .columns = 133, .place = {.misaligned = true}, .gap = 3, .output_dtype = KL_F32},
      {.tokens = 3, .rows = 37, .columns = 320, .place = {.exact = true}, .flags = KL_MATMUL_ACCUMULATE},
      {.tokens = 5,
       .rows = 65,
       .columns = 63,
       .place = {.exact = true},
       .output_dtype = KL_F32,
       .flags = KL_MATMUL_TRANSPOSE},
  };
  // Rows that TMA can address, and rows that in most of GGUF's types it cannot.
  const ProductCase for_tensor_cores[] = {
      {.tokens = 2, .rows = 19, .columns = 4096, .place = {.exact = true}},
      {.tokens = 19, .rows = 35, .columns = 672, .place = {.exact = true}},
  };
  size_t turn = 0;
  for (const Encoding& encoding : awkward_encodings()) {
    for (const ProductCase& each : taking_turns)
      run_product_case(suite, session, in_format(each, encoding, kFloatTypes[turn++ % 3]));
    if (!session.is_gpu()) continue;
    for (const ProductCase& each : for_tensor_cores) {
      for (const int32_t dtype : kFloatTypes) run_product_case(suite, session, in_format(each, encoding, dtype));
    }
  }
  for (const char* format : {"int4_grouped", "mxfp4", "q4_0", "q4_k", "q6_k", "q8_0"}) {
    const ProductCase many{.tokens = session.is_gpu() ? 270 : 9,
                           .rows = 264,
                           .columns = 288,
                           .place = {.exact = true},
                           .input_size = 3000};
    run_product_case(suite, session, in_format(many, {format}, turn++ % 2 == 0 ? KL_F16 : KL_BF16));
  }
}

// Heights at which a tile leaves some of its warps idle, so that the blocks fill the GPU.
void tall_cases(Suite& suite, const Session& session) {
  for (const int64_t rows : {6100, 10243, 18900}) {
    for (const char* format : {"int4_grouped", "q8_0"})
      run_product_case(suite, session,
                       {.tokens = 9, .rows = rows, .columns = 64, .encoding = {format}, .place = {.exact = true}});
  }
}

// Shapes for which matmul_gemv takes several slabs, rounds or waves, and inputs at both ends of their range.
void gemv_cases(Suite& suite, const Session& session) {
  const ProductCase cases[] = {
      {.tokens = 1,
       .rows = 1500,
       .columns = 256,
       .encoding = {"q6_k"},
       .dtype = KL_F32,
       .place = {.exact = true},
       .input_size = 1e30F},
      {.tokens = 2,
       .rows = 4229,
       .columns = 32,
       .encoding = {"q5_0"},
       .place = {.exact = true},
       .output_dtype = KL_F32},
      {.tokens = 1, .rows = 5, .columns = 66560, .encoding = {"q4_k"}, .dtype = KL_F32, .input_size = 1e-30F},
      {.tokens = 16,
       .rows = 300,
       .columns = 5184,
       .encoding = {.format = "int4_grouped", .zero_points = true},
       .dtype = KL_BF16,
       .output_dtype = KL_F32,
       .input_size = 1e20F},
      {.tokens = 7,
       .rows = 23,
       .columns = 9600,
       .encoding = {"nvfp4"},
       .dtype = KL_F32,
       .gap = 4,
       .output_dtype = KL_BF16},
      {.tokens = 3,
       .rows = 33,
       .columns = 96,
       .encoding = {"mxfp4_gguf"},
       .place = {.misaligned = true, .exact = true},
       .input_size = 1e-4F},
  };
  constexpr int64_t kTooLongForSmallLimit = 1 << 16;  // One row of x would not fit.
  for (const ProductCase& each : cases) {
    if (!suite.pass().all_on_host || each.columns < kTooLongForSmallLimit) run_product_case(suite, session, each);
  }
}

// Values beyond f16's range must survive the rounding.
void rounded_input_cases(Suite& suite, const Session& session) {
  const ProductCase cases[] = {
      {.tokens = 3, .rows = 40, .columns = 512, .encoding = {"q4_k"}, .output_dtype = KL_F32},
      {.tokens = 70,
       .rows = 33,
       .columns = 133,
       .encoding = {"nf4"},
       .place = {.misaligned = true, .exact = true},
       .gap = 1},
      {.tokens = 9,
       .rows = 24,
       .columns = 64,
       .encoding = {.format = "int4_grouped", .block_size = 32, .reordered = true}},
      {.tokens = 21, .rows = 16, .columns = 72, .encoding = {"dense"}, .weight_dtype = KL_BF16, .counts = {1, 0, 20}},
      {.tokens = 5, .rows = 64, .columns = 44, .encoding = {"q8_0"}, .flags = KL_MATMUL_TRANSPOSE},
  };
  for (ProductCase each : cases) {
    each.dtype = KL_F32;
    each.input_size = 1e6F;
    each.flags |= KL_MATMUL_ROUND_INPUT;
    run_product_case(suite, session, each);
  }
}

// Each of the CPU's layouts, with whole and ragged vectors, stretches, tiles and batches.
void cpu_cases(Suite& suite, const Session& session) {
  const ProductCase shapes[] = {
      {.tokens = 1, .rows = 13, .columns = 8448, .place = {.exact = true}},
      {.tokens = 3, .rows = 50, .columns = 96, .place = {.misaligned = true, .exact = true}, .output_dtype = KL_F32},
      {.tokens = 4, .rows = 7, .columns = 2208, .place = {.exact = true}, .flags = KL_MATMUL_ACCUMULATE},
      {.tokens = 290, .rows = 13, .columns = 32, .gap = 3, .input_size = 3000},
      {.tokens = 12, .rows = 14, .columns = 160, .output_dtype = KL_F32, .counts = {2, 0, 10}},
  };
  size_t turn = 0;
  for (const ProductCase& shape : shapes) {
    for (const char* format : {"q4_0", "q4_k", "q8_0"}) {
      ProductCase each = in_format(shape, {format}, kFloatTypes[turn++ % 3]);
      each.x_encoding = Encoding{"q8_0"};
      run_product_case(suite, session, each);
    }
    if (session.is_gpu()) return;  // It leaves x as it is.
    for (const char* format : {"fp4", "int4_grouped", "mxfp4"})
      run_product_case(suite, session, in_format(shape, {format, 32}, kFloatTypes[turn++ % 3]));
    ++turn;
  }
}

void dense_cases(Suite& suite, const Session& session, int32_t dtype) {
  const ProductCase cases[] = {
      {.tokens = 2, .rows = 3, .columns = 0, .output_dtype = KL_BF16},
      {.tokens = 1, .rows = 1, .columns = 1, .place = {.exact = true}},
      {.tokens = 63, .rows = 65, .columns = 67, .place = {.misaligned = true}, .gap = 2, .output_dtype = KL_F32},
      {.tokens = 3, .rows = 72, .columns = 2056, .place = {.exact = true}, .flags = KL_MATMUL_ACCUMULATE},
      {.tokens = 7, .rows = 61, .columns = 197, .place = {.exact = true}, .gap = 3, .output_dtype = dtype},
      {.tokens = 260,
       .rows = 136,
       .columns = 72,
       .gap = 8,
       .output_dtype = dtype,
       .input_size = dtype == KL_F16 ? 3000 : 1e5F},
      {.tokens = 2, .rows = 33, .columns = 2100, .input_size = dtype == KL_F16 ? 1e-2F : 1e-32F},
      {.tokens = 19, .rows = 70, .columns = 1064, .place = {.exact = true}, .weight_dtype = KL_BF16},
      {.tokens = 4, .rows = 40, .columns = 48, .weight_dtype = dtype == KL_BF16 ? KL_F32 : KL_BF16},
  };
  for (ProductCase each : cases) {
    each.encoding.format = "dense";
    each.dtype = dtype;
    run_product_case(suite, session, each);
    each.flags |= KL_MATMUL_TRANSPOSE;
    run_product_case(suite, session, each);
  }
  // Under a small memory limit, the sums outlast several pieces of the weights.
  run_product_case(suite, session,
                   {.tokens = 3,
                    .rows = 256,
                    .columns = 1500,
                    .encoding = {.nested = true},
                    .dtype = dtype,
                    .output_dtype = dtype,
                    .flags = KL_MATMUL_TRANSPOSE | KL_MATMUL_ACCUMULATE});
}

// A NaN scale must spoil its own row's outputs, and no others.
void nan_scale_case(Suite& suite, const Session& session, int32_t dtype) {
  constexpr int64_t kRows = 40;
  constexpr int64_t kColumns = 192;
  constexpr int64_t kBadRow = 17;
  Random random(11);
  HostQuantized weights = quantize_on_host(suite.reference(), random.normals(KL_F32, {kRows, kColumns}).tensor(), {});
  store_float(weights.parts[KL_PART_SCALES].data(), KL_F32, kBadRow * kColumns / 64, std::nanf(""));
  const GuardedQuantized w(session, {}, weights);
  const GuardedArray x(session, {}, random.normals(dtype, {1, kColumns}));
  const PlacedProduct alike(suite, session, {.tokens = 1, .rows = 1, .dtype = dtype});
  suite.run_on_each(
      alike.kernels(), formatted("matmul of {} with a NaN scale", dtype_name(dtype)), [&](const std::string& kernel) {
        const GuardedArray y(session, {}, dtype, {1, kRows});
        const kl_call call = session.call(kernel);
        kl::check(queue<kl_matmul, kl_matmul_plan>(session, call, x.tensor(), w.view(), y.tensor(), nullptr));
        const HostArray result = y.read();
        for (int64_t row = 0; row < kRows; ++row) {
          expect(std::isnan(result.at(row)) == (row == kBadRow), "y[{}] is {}", row, result.at(row));
        }
      });
}

}  // namespace

void matmul_cases(Suite& suite, const Session& session) {
  for (const int32_t dtype : kFloatTypes) {
    nf4_cases(suite, session, dtype);
    dense_cases(suite, session, dtype);
    nan_scale_case(suite, session, dtype);
  }
  format_cases(suite, session);
  if (session.is_gpu()) {
    tall_cases(suite, session);
    gemv_cases(suite, session);
  }
  rounded_input_cases(suite, session);
  cpu_cases(suite, session);
}

}  // namespace kernlet::check
