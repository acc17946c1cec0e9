/* Prunes a matrix to vectors of 8 x 1, quantizes it to 8 bits, and multiplies. */
#include <kernlet/kernlet.h>
#include <stdio.h>
#include <stdlib.h>

enum { M = 64, K = 128, N = 32 };
static float weights[M][K], output[M][N];
static int8_t input[K][N];

static void check(kl_status status) {
  if (status == KL_OK) return;
  fprintf(stderr, "%s\n", kl_last_error());
  exit(1);
}

int main(void) {
  for (int k = 0; k < K; ++k) {
    for (int m = 0; m < M; ++m) weights[m][k] = k % 8 == 0 ? 2.0F : 0.01F;
    for (int n = 0; n < N; ++n) input[k][n] = (int8_t)n;
  }
  const kl_sparse_source source = {.size = sizeof(source),
                                   .flags = KL_CONVERT_PRUNE,
                                   .dense = {.data = weights, .dtype = KL_F32, .rank = 2, .shape = {M, K}},
                                   .sparsity = 0.875,
                                   .bits = 8};
  kl_sparse a = {.size = sizeof(a), .vector_length = 8};
  check(kl_sparse_init(&source, &a));
  const size_t entries = (size_t)a.indices.shape[0];
  a.offsets.data = malloc((M / 8 + 1) * sizeof(int32_t));
  a.indices.data = malloc(entries * sizeof(int32_t));
  a.values.data = malloc(entries * 8);
  a.scales.data = malloc(M * sizeof(float));
  check(kl_sparse_convert(&source, &a));

  kl_context* context = NULL;
  check(kl_context_create(NULL, &context));
  const kl_tensor b = {.data = input, .dtype = KL_I8, .rank = 2, .shape = {K, N}};
  const kl_tensor c = {.data = output, .dtype = KL_F32, .rank = 2, .shape = {M, N}};
  check(kl_spmm(context, &a, &b, &c, NULL, NULL));
  printf("%zu vectors, and c[0][3] = %g\n", entries, output[0][3]);

  free(a.offsets.data);
  free(a.indices.data);
  free(a.values.data);
  free(a.scales.data);
  return kl_context_destroy(context);
}
