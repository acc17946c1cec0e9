/* The example add-on. Its operations take f32 tensors of up to four axes, with any strides, through kl_run. */
#ifndef EXAMPLE_H
#define EXAMPLE_H

#include <kernlet/addon.h>

/* y = x + alpha * b. b is broadcast to x's shape, and y may be x itself. */
#define EXAMPLE_ADD "example.add"
enum { EXAMPLE_ADD_X, EXAMPLE_ADD_B, EXAMPLE_ADD_Y, EXAMPLE_ADD_OPERANDS };

typedef struct example_add_options {
  uint32_t size;
  uint32_t flags; /* None yet. */
  double alpha;   /* 0 means 1. */
} example_add_options;

/* Divides each row of x by its root mean square, and multiplies it by the weight. The weight is optional and is
 * broadcast, and y may be x itself. */
#define EXAMPLE_RMS_NORM "example.rms_norm"
enum { EXAMPLE_NORM_X, EXAMPLE_NORM_WEIGHT, EXAMPLE_NORM_Y, EXAMPLE_NORM_OPERANDS };

typedef struct example_rms_norm_options {
  uint32_t size;
  uint32_t flags; /* None yet. */
  double epsilon; /* Added to the mean square. 0 means EXAMPLE_DEFAULT_EPSILON. */
} example_rms_norm_options;

#define EXAMPLE_DEFAULT_EPSILON 1e-6

/* The sum of a row's squares is NaN or infinite in f32. The fault's index counts rows, and that row of y is NaN. */
enum { EXAMPLE_CAUSE_BAD_ROW = KL_FIRST_ADDON_CAUSE };

#endif
