#include <kernlet/kernlet.h>
#include <stdio.h>
#include <stdlib.h>

enum { N = 256, K = 512 };
static float weights[N][K], input[K], output[N];

static void check(kl_status status) {
  if (status == KL_OK) return;
  fprintf(stderr, "%s\n", kl_last_error());
  exit(1);
}

int main(void) {
  for (int k = 0; k < K; ++k) {
    input[k] = 1.0F / K;
    for (int n = 0; n < N; ++n) weights[n][k] = (float)n;
  }
  kl_context* context = NULL; /* A GPU if its plugin is installed, or else the CPU. */
  check(kl_context_create(NULL, &context));

  const kl_tensor dense = {.data = weights, .dtype = KL_F32, .rank = 2, .shape = {N, K}};
  kl_quantized w = {.size = sizeof(w), .view = dense};
  check(kl_quantized_init(&w, "nf4"));
  for (int i = 0; i < KL_MAX_PARTS; ++i) w.parts[i].data = malloc(w.parts[i].bytes);
  check(kl_quantize(context, &dense, &w, NULL, NULL));

  const kl_tensor x = {.data = input, .dtype = KL_F32, .rank = 1, .shape = {K}};
  const kl_tensor y = {.data = output, .dtype = KL_F32, .rank = 1, .shape = {N}};
  check(kl_matmul(context, &x, &w, &y, NULL, NULL));

  int32_t device = 0;
  int32_t device_id = 0;
  check(kl_context_device(context, &device, &device_id));
  printf("y[42] = %g, on the %s\n", output[42], device == KL_CUDA ? "GPU" : "CPU");

  for (int i = 0; i < KL_MAX_PARTS; ++i) free(w.parts[i].data);
  return kl_context_destroy(context);
}
