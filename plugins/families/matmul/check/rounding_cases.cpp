// Products on values like a real model's, where errors in the decoded weights add up instead of cancelling.
#include "plugins/families/matmul/check/product.hpp"

namespace kernlet::check {
namespace {

// bf16 has f32's range, also on a GPU that multiplies it as f16. GGUF's scales are f16, so its weights cannot be tiny.
void range_cases(Suite& suite, const Session& session) {
  ProductCase each{.tokens = 5, .rows = 32, .columns = 3072, .dtype = KL_BF16, .values = Values::kGrowing};
  const auto run = [&](const Encoding& encoding, float size, uint32_t flags = 0) {
    each.encoding = encoding;
    each.weight_size = size;
    each.flags = flags;
    run_product_case(suite, session, each);
  };
  for (const char* format : {"q4_0", "q5_0", "q3_k", "q4_k", "q6_k", "q8_0", "iq4_xs"}) run({format}, 5e4F);
  for (const float size : {1e-20F, 1e20F}) {
    for (const char* format : {"nf4", "mxfp4", "nvfp4", "fp8_e4m3", "dense"}) run({format}, size);
    run({.format = "int4_grouped", .scale_dtype = KL_F32}, size);
    run({"fp8_e5m2", 128}, size);
    for (const char* format : {"mxfp4", "dense"}) run({format}, size, KL_MATMUL_TRANSPOSE);
  }
}

}  // namespace

void rounding_cases(Suite& suite, const Session& session) {
  std::vector<Encoding> encodings = usual_encodings();
  encodings.insert(encodings.end(), {{"nf4", 32},
                                     {"nf4", 512},
                                     {"nf4", 4096},
                                     {"fp4", 4096},
                                     {.format = "int4_grouped", .zero_points = true},
                                     {.format = "int4_grouped", .block_size = KL_BLOCK_WHOLE, .zero_points = true},
                                     {.format = "int4_grouped", .zero_points = true, .scale_dtype = KL_F32},
                                     {"dense"}});
  for (const Values values : {Values::kOneSigned, Values::kOutlierColumns, Values::kPruned}) {
    ProductCase each{.tokens = 2, .rows = session.is_gpu() ? 96 : 16, .columns = 4096, .values = values};
    // A CPU decodes to f32 whatever the type of x.
    for (const int32_t dtype : session.is_gpu() ? std::vector{+KL_F32, +KL_F16, +KL_BF16} : std::vector{+KL_F32}) {
      each.dtype = dtype;
      for (const Encoding& encoding : encodings) {
        each.encoding = encoding;
        each.x_encoding = {};
        run_product_case(suite, session, each);
        if (encoding.format != "int8" && (encoding.format != "fp8_e4m3" || encoding.block_rows == KL_BLOCK_WHOLE))
          continue;
        each.x_encoding = Encoding{encoding.format, encoding.block_size};
        run_product_case(suite, session, each);
      }
    }
  }
  range_cases(suite, session);
  // Beside outliers, nesting gives a long row's other blocks only a few scales between them.
  run_product_case(suite, session,
                   {.tokens = 2,
                    .rows = 64,
                    .columns = 16384,
                    .encoding = {.nested = true},
                    .dtype = KL_BF16,
                    .values = Values::kOutlierColumns});
  // A backward pass sums down the columns of w.
  for (const Encoding& encoding : {Encoding{"nf4"}, Encoding{"q4_k"}}) {
    run_product_case(suite, session,
                     {.tokens = 2,
                      .rows = 256,
                      .columns = 1536,
                      .encoding = encoding,
                      .dtype = KL_BF16,
                      .flags = KL_MATMUL_TRANSPOSE,
                      .values = Values::kOneSigned});
  }
}

}  // namespace kernlet::check
