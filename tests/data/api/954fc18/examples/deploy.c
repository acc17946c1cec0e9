/* A service that changes its plugin while it runs. Each line of its input is a request: "swap" takes the best plugin
 * that is installed now, "swap NAME" takes that one, and anything else is work. */
#include <kernlet/kernlet.h>
#include <stdio.h>
#include <string.h>

enum { COUNT = 64 };

static kl_status work(kl_context* context) {
  static float values[COUNT];
  static uint8_t codes[COUNT / 2];
  static float scale;
  const kl_tensor x = {.data = values, .dtype = KL_F32, .rank = 1, .shape = {COUNT}};
  kl_quantized q = {.size = sizeof(q), .view = x, .block_size = COUNT};
  const kl_status status = kl_quantized_init(&q, "nf4");
  q.parts[KL_PART_CODES].data = codes;
  q.parts[KL_PART_SCALES].data = &scale;
  return status != KL_OK ? status : kl_quantize(context, &x, &q, NULL, NULL);
}

static void print_backend(kl_context* context) {
  static char json[1 << 17];
  uint64_t needed = 0;
  char name[32] = "unknown";
  const char* field = NULL;
  if (kl_describe(context, "context", json, sizeof(json), &needed) == KL_OK) field = strstr(json, "\"backend\"");
  if (field != NULL) sscanf(field, "\"backend\" : \"%31[^\"]", name);
  printf("served by %s\n", name);
}

int main(void) {
  kl_context* context = NULL;
  kl_status status = kl_context_create(NULL, &context);
  for (char line[4096]; status == KL_OK && fgets(line, sizeof(line), stdin) != NULL; fflush(stdout)) {
    line[strcspn(line, "\r\n")] = '\0';
    if (strncmp(line, "swap", 4) != 0) {
      status = work(context);
      if (status == KL_OK) print_backend(context);
    } else if (kl_context_swap(context, line[4] == ' ' ? line + 5 : NULL) == KL_OK) {
      puts("swapped");
    } else {
      printf("kept the plugin: %s\n", kl_last_error());
    }
  }
  if (status != KL_OK) fprintf(stderr, "%s\n", kl_last_error());
  kl_context_destroy(context);
  return status != KL_OK;
}
