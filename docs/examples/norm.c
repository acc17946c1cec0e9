#include <kernlet/kernlet.h>
#include <kernlet/llm.h>
#include <stdio.h>

int main(void) {
  float values[2][2] = {{1, 7}, {-2, 2}};
  float weight[2] = {10, 10};
  const kl_tensor x = {.data = values, .dtype = KL_F32, .rank = 2, .shape = {2, 2}};
  const kl_tensor operands[KL_LLM_NORM_OPERANDS] = {
      [KL_LLM_NORM_X] = x,
      [KL_LLM_NORM_WEIGHT] = {.data = weight, .dtype = KL_F32, .rank = 1, .shape = {2}},
      [KL_LLM_NORM_Y] = x,
  };
  const kl_llm_norm_options options = {.size = sizeof(options), .kind = KL_LLM_RMS_NORM};

  kl_context* context = NULL;
  if (kl_context_create(NULL, &context) != KL_OK ||
      kl_run(context, KL_LLM_NORM, KL_LLM_NORM_OPERANDS, operands, &options, NULL) != KL_OK) {
    fprintf(stderr, "%s\n", kl_last_error());
    return 1;
  }
  printf("The first row is %g, %g\n", values[0][0], values[0][1]);
  return kl_context_destroy(context);
}
