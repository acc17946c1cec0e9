/* Usage: embedding MODEL TENSOR ROW. Decodes one row of a quantized matrix, straight from the file. */
#include <kernlet/files.h>
#include <stdio.h>
#include <stdlib.h>

static void check(kl_status status) {
  if (status == KL_OK) return;
  fprintf(stderr, "%s\n", kl_last_error());
  exit(1);
}

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  kl_file* file = NULL;
  check(kl_file_open(argv[1], NULL, &file));
  kl_quantized table = {.size = sizeof(table)};
  check(kl_file_quantized(file, argv[2], &table));

  const kl_context_options on_cpu = {.size = sizeof(on_cpu), .device = "cpu"};
  kl_context* context = NULL;
  check(kl_context_create(&on_cpu, &context));
  int64_t row = strtoll(argv[3], NULL, 10);
  float* values = calloc((size_t)table.view.shape[1] + 1, sizeof(float));
  const kl_tensor index = {.data = &row, .dtype = KL_I64};
  const kl_tensor y = {.data = values, .dtype = KL_F32, .rank = 1, .shape = {table.view.shape[1]}};
  check(kl_gather(context, &table, &index, &y, NULL, NULL));
  printf("row %ld of %ld starts with %g\n", (long)row, (long)table.view.shape[0], values[0]);

  free(values);
  kl_context_destroy(context);
  return kl_file_close(file);
}
