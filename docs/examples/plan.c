/* Plans a layer once, and launches it for each token with that token's addresses. */
#include <kernlet/kernlet.h>
#include <stdio.h>
#include <stdlib.h>

enum { N = 256, K = 512, TOKENS = 3 };
static float weights[N][K], inputs[TOKENS][K], outputs[TOKENS][N];

static void check(kl_status status) {
  if (status == KL_OK) return;
  fprintf(stderr, "%s\n", kl_last_error());
  exit(1);
}

/* A matrix in the context's own memory, which kl_context_destroy frees. */
static kl_tensor allocate_like(kl_context* context, kl_tensor matrix) {
  check(kl_context_device(context, &matrix.device, &matrix.device_id));
  const uint64_t count = (uint64_t)(matrix.shape[0] * matrix.shape[1]);
  check(kl_allocate(context, matrix.device, count * sizeof(float), &matrix.data));
  return matrix;
}

int main(void) {
  for (int k = 0; k < K; ++k) {
    for (int token = 0; token < TOKENS; ++token) inputs[token][k] = (float)(token + 1) / K;
    for (int n = 0; n < N; ++n) weights[n][k] = (float)n;
  }
  kl_context* context = NULL;
  check(kl_context_create(NULL, &context));

  const kl_tensor dense = {.data = weights, .dtype = KL_F32, .rank = 2, .shape = {N, K}};
  kl_quantized w = {.size = sizeof(w), .view = dense};
  check(kl_context_device(context, &w.view.device, &w.view.device_id));
  check(kl_quantized_init(&w, "nf4"));
  for (int i = 0; i < KL_MAX_PARTS; ++i) check(kl_allocate(context, w.view.device, w.parts[i].bytes, &w.parts[i].data));
  check(kl_quantize(context, &dense, &w, NULL, NULL));

  const kl_tensor host_x = {.data = inputs, .dtype = KL_F32, .rank = 2, .shape = {TOKENS, K}};
  const kl_tensor host_y = {.data = outputs, .dtype = KL_F32, .rank = 2, .shape = {TOKENS, N}};
  const kl_tensor all_x = allocate_like(context, host_x);
  const kl_tensor all_y = allocate_like(context, host_y);
  check(kl_copy(context, &host_x, &all_x, NULL));

  /* The plan is for one token. It checks the arguments and chooses the kernel. */
  kl_tensor x = all_x;
  kl_tensor y = all_y;
  x.shape[0] = y.shape[0] = 1;
  kl_plan* plan = NULL;
  check(kl_matmul_plan(context, &x, &w, &y, NULL, NULL, &plan));
  kl_call call = {.size = sizeof(call)};
  check(kl_plan_scratch(plan, &call.scratch.bytes));
  check(kl_allocate(context, x.device, call.scratch.bytes, &call.scratch.data));

  for (int64_t token = 0; token < TOKENS; ++token) {
    void* addresses[] = {(float*)all_x.data + token * K, w.parts[KL_PART_CODES].data, w.parts[KL_PART_SCALES].data,
                         (float*)all_y.data + token * N};
    check(kl_plan_launch(plan, addresses, 4, &call));
  }
  check(kl_copy(context, &all_y, &host_y, &call));
  printf("y[42] = %g, %g, %g\n", outputs[0][42], outputs[1][42], outputs[2][42]);

  check(kl_plan_destroy(plan));
  return kl_context_destroy(context);
}
