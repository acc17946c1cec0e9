/* 5 G + 6 (2 G) + 7 (3 G) on BLS12-381, with prepared points. */
#include <kernlet/kernlet.h>
#include <kernlet/msm.h>
#include <stdio.h>
#include <stdlib.h>

enum { N = 3, POINT = 96, COMPRESSED = 48 };

static void check(kl_status status) {
  if (status == KL_OK) return;
  fprintf(stderr, "%s\n", kl_last_error());
  exit(1);
}

static kl_tensor rows_of(void* data, int64_t bytes) {
  return (kl_tensor){.data = data, .dtype = KL_U8, .rank = 2, .shape = {N, bytes}};
}

int main(void) {
  static uint8_t factors[N][KL_MSM_SCALAR_BYTES] = {{1}, {2}, {3}};
  static uint8_t scalars[N][KL_MSM_SCALAR_BYTES] = {{5}, {6}, {7}};
  static uint8_t points[N][POINT], table[2048], sum[COMPRESSED];
  kl_context* context = NULL;
  check(kl_context_create(NULL, &context));
  kl_msm_options options = {.size = sizeof(options), .curve = KL_MSM_BLS12_381};

  const kl_tensor generating[] = {rows_of(factors, KL_MSM_SCALAR_BYTES), rows_of(points, POINT)};
  check(kl_run(context, KL_MSM_GENERATE, KL_MSM_GENERATE_OPERANDS, generating, &options, NULL));

  const int64_t copies = kl_msm_copies(N, sizeof(points), sizeof(table));
  const kl_tensor prepared = {.data = table, .dtype = KL_U8, .rank = 4, .shape = {copies, 1, N, POINT}};
  const kl_tensor preparing[] = {rows_of(points, POINT), prepared};
  options.output = KL_MSM_PREPARED;
  check(kl_run(context, KL_MSM_CONVERT, KL_MSM_CONVERT_OPERANDS, preparing, &options, NULL));

  const kl_tensor output = {.data = sum, .dtype = KL_U8, .rank = 1, .shape = {COMPRESSED}};
  const kl_tensor summing[] = {rows_of(scalars, KL_MSM_SCALAR_BYTES), prepared, output};
  options.points = KL_MSM_PREPARED;
  options.output = KL_MSM_ZCASH;
  check(kl_run(context, KL_MSM_SUM, KL_MSM_SUM_OPERANDS, summing, &options, NULL));

  for (int i = 0; i < COMPRESSED; ++i) printf("%02x", sum[i]);
  printf("\n");
  return kl_context_destroy(context);
}
