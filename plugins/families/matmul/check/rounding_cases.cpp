// Products on values like a real model's, where errors in the decoded weights add up instead of cancelling.
#include "plugins/families/matmul/check/product.hpp"

namespace kernlet::check {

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
