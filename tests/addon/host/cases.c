#include "cases.h"

#include <math.h>
#include <stdlib.h>

#include "../example.h"

/* x has this shape. It is several times the selftest's small memory limit, so the core must cut it. */
enum { kBatch = 3, kHeads = 5, kTokens = 37, kLength = 301 };
enum { kRows = kBatch * kHeads * kTokens, kCount = kRows * kLength };
enum { kRoom = 2 * kCount }; /* For an operand with gaps. */

typedef struct {
  const char* name;
  int64_t x_strides[KL_MAX_AXES];
  int64_t other_shape[KL_MAX_AXES]; /* Of b, or of the weight. */
  int is_in_place;
} Layout;

enum { kHead = kTokens * kLength, kItem = kHeads * kHead };
static const Layout kLayouts[] = {
    {"packed", {kItem, kHead, kLength, 1}, {kBatch, kHeads, kTokens, kLength}, 0},
    {"one row for all, in place", {kItem, kHead, kLength, 1}, {1, 1, 1, kLength}, 1},
    {"heads and tokens swapped", {kItem, kLength, (int64_t)kHeads* kLength, 1}, {1, kHeads, 1, kLength}, 0},
    {"transposed, in place", {kItem, kHead, 1, kTokens}, {kBatch, 1, kTokens, 1}, 1},
    {"gaps on every axis", {kItem + 9000, kHead + 900, kLength + 19, 1}, {1, 1, 1, 1}, 1},
    {"every other value",
     {(int64_t)2 * kItem, (int64_t)2 * kHead, (int64_t)2 * kLength, 2},
     {1, 1, kTokens, kLength},
     0},
};

typedef struct {
  float x[kRoom];
  float other[kCount];
  float y[kCount];
  double expected[kCount];
} Values;

/* The element that goes with x's element of that row-major index. */
static float* at(const kl_tensor* tensor, int64_t index) {
  static const int64_t kShape[] = {kBatch, kHeads, kTokens, kLength};
  float* data = tensor->data;
  int64_t packed = 1;
  for (int axis = KL_MAX_AXES - 1; axis >= 0; packed *= tensor->shape[axis], index /= kShape[axis--])
    data += index % kShape[axis] % tensor->shape[axis] * (tensor->strided ? tensor->strides[axis] : packed);
  return data;
}

static void lay_out(const Layout* layout, Values* values, kl_tensor* x, kl_tensor* other, kl_tensor* y) {
  const kl_tensor packed = {.dtype = KL_F32, .rank = KL_MAX_AXES, .shape = {kBatch, kHeads, kTokens, kLength}};
  *x = *other = *y = packed;
  x->data = values->x;
  x->strided = 1;
  other->data = values->other;
  y->data = values->y;
  for (int axis = 0; axis < KL_MAX_AXES; ++axis) {
    x->strides[axis] = layout->x_strides[axis];
    other->shape[axis] = layout->other_shape[axis];
  }
  if (layout->is_in_place) *y = *x;
}

static void add_case(const Layout* layout, Values* values, void (*run)(void*, const kl_case*), void* suite) {
  const example_add_options options = {.size = sizeof(options), .alpha = -0.75};
  kl_tensor t[EXAMPLE_ADD_OPERANDS];
  lay_out(layout, values, &t[EXAMPLE_ADD_X], &t[EXAMPLE_ADD_B], &t[EXAMPLE_ADD_Y]);
  for (int64_t i = 0; i < kCount; ++i)
    values->expected[i] = *at(&t[EXAMPLE_ADD_X], i) + options.alpha * *at(&t[EXAMPLE_ADD_B], i);
  const double* expected[] = {[EXAMPLE_ADD_Y] = values->expected};
  const kl_case one = {layout->name, "add", t, &options, expected, .tolerance = 2e-7};
  run(suite, &one);
}

static void norm_case(const Layout* layout, int has_weight, Values* values, void (*run)(void*, const kl_case*),
                      void* suite) {
  kl_tensor t[EXAMPLE_NORM_OPERANDS];
  const kl_tensor* x = &t[EXAMPLE_NORM_X];
  kl_tensor* weight = &t[EXAMPLE_NORM_WEIGHT];
  lay_out(layout, values, &t[EXAMPLE_NORM_X], weight, &t[EXAMPLE_NORM_Y]);
  for (int64_t first = 0; first < kCount; first += kLength) {
    double squares = 0;
    for (int64_t i = first; i < first + kLength; ++i) squares += (double)*at(x, i) * *at(x, i);
    for (int64_t i = first; i < first + kLength; ++i)
      values->expected[i] =
          *at(x, i) / sqrt(squares / kLength + EXAMPLE_DEFAULT_EPSILON) * (has_weight ? *at(weight, i) : 1);
  }
  if (!has_weight) *weight = (kl_tensor){0};
  const double* expected[] = {[EXAMPLE_NORM_Y] = values->expected};
  const kl_case one = {layout->name, "rms_norm", t, NULL, expected, .tolerance = 2e-6};
  run(suite, &one);
}

static void fault_case(Values* values, void (*run)(void*, const kl_case*), void* suite) {
  enum { kBadRow = kRows - 50 };
  kl_tensor t[EXAMPLE_NORM_OPERANDS];
  lay_out(&kLayouts[0], values, &t[EXAMPLE_NORM_X], &t[EXAMPLE_NORM_WEIGHT], &t[EXAMPLE_NORM_Y]);
  values->x[kBadRow * kLength + 7] = values->x[kCount - 1] = INFINITY;
  const kl_case one = {"two infinite values", "rms_norm", t,
                       .fault = {KL_BAD_DATA, EXAMPLE_CAUSE_BAD_ROW, kBadRow + 1}};
  run(suite, &one);
}

void example_cases(void (*run)(void* suite, const kl_case* one), void* suite) {
  Values* values = malloc(sizeof(*values));
  if (values == NULL) return; /* The selftest then says that no case ran the kernels. */
  for (int i = 0; i < kRoom; ++i) values->x[i] = sinf((float)i) * (float)(1 + i % 7);
  for (int i = 0; i < kCount; ++i) {
    values->other[i] = cosf(3 * (float)i);
    values->y[i] = NAN;
  }
  for (size_t i = 0; i < sizeof(kLayouts) / sizeof(kLayouts[0]); ++i) {
    add_case(&kLayouts[i], values, run, suite);
    norm_case(&kLayouts[i], i > 0, values, run, suite);
  }
  fault_case(values, run, suite);
  free(values);
}
