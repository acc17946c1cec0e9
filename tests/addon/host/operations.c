/* The example's host library: what it declares to the core, and its CPU kernels. */
#include <kernlet/plugin.h>
#include <math.h>
#include <stddef.h>

#include "../example.h"
#include "cases.h"

enum { kLastAxis = KL_MAX_AXES - 1, kRowsInTask = 16 };

typedef struct {
  const kl_host* host;
  const kl_job* job;
} Task;

/* One run of an operand along the last axis. `data` is NULL if the operand is absent. */
typedef struct {
  float* data;
  int64_t stride;
} Row;

static Row row_of(const kl_job* job, int operand, int64_t row) {
  const kl_tensor* tensor = job->operands[operand];
  Row found = {tensor->data, tensor->strides[kLastAxis]};
  for (int axis = kLastAxis - 1; axis >= 0 && found.data != NULL; row /= tensor->shape[axis--])
    found.data += row % tensor->shape[axis] * tensor->strides[axis];
  return found;
}

/* The job may be a piece of the call. A fault's index counts the rows of the whole. */
static int64_t row_in_whole(const kl_job* job, int64_t row) {
  int64_t index = 0;
  int64_t rows_inside = 1;
  for (int axis = kLastAxis - 1; axis >= 0; --axis) {
    index += (job->axes[axis].first + row % job->axes[axis].count) * rows_inside;
    row /= job->axes[axis].count;
    rows_inside *= job->axes[axis].whole;
  }
  return index;
}

static kl_status for_each_row(const kl_host* host, const kl_job* job, void (*body)(void*, int64_t, int64_t)) {
  Task task = {host, job};
  host->parallel_for(host->self, job->axes[0].count * job->axes[1].count * job->axes[2].count, kRowsInTask, body,
                     &task);
  return KL_OK;
}

static void add_rows(void* task, int64_t begin, int64_t end) {
  const kl_job* job = ((const Task*)task)->job;
  const example_add_options* options = job->options;
  const float alpha = options->alpha != 0 ? (float)options->alpha : 1;
  for (int64_t row = begin; row < end; ++row) {
    const Row x = row_of(job, EXAMPLE_ADD_X, row);
    const Row b = row_of(job, EXAMPLE_ADD_B, row);
    const Row y = row_of(job, EXAMPLE_ADD_Y, row);
    for (int64_t i = 0; i < job->axes[kLastAxis].count; ++i)
      y.data[i * y.stride] = x.data[i * x.stride] + alpha * b.data[i * b.stride];
  }
}

static void normalize_rows(void* task, int64_t begin, int64_t end) {
  const kl_host* host = ((const Task*)task)->host;
  const kl_job* job = ((const Task*)task)->job;
  const example_rms_norm_options* options = job->options;
  const float epsilon = (float)(options->epsilon != 0 ? options->epsilon : EXAMPLE_DEFAULT_EPSILON);
  const int64_t length = job->axes[kLastAxis].count;
  for (int64_t row = begin; row < end; ++row) {
    const Row x = row_of(job, EXAMPLE_NORM_X, row);
    const Row weight = row_of(job, EXAMPLE_NORM_WEIGHT, row);
    const Row y = row_of(job, EXAMPLE_NORM_Y, row);
    float squares = 0;
    for (int64_t i = 0; i < length; ++i) squares += x.data[i * x.stride] * x.data[i * x.stride];
    if (!isfinite(squares)) host->report(host->self, job->call->report, EXAMPLE_CAUSE_BAD_ROW, row_in_whole(job, row));
    const float factor = isfinite(squares) ? 1 / sqrtf(squares / (float)length + epsilon) : NAN;
    for (int64_t i = 0; i < length; ++i)
      y.data[i * y.stride] = x.data[i * x.stride] * factor * (weight.data != NULL ? weight.data[i * weight.stride] : 1);
  }
}

static kl_status add(const kl_host* host, const kl_job* job) { return for_each_row(host, job, add_rows); }

static kl_status rms_norm(const kl_host* host, const kl_job* job) { return for_each_row(host, job, normalize_rows); }

static kl_status check_epsilon(const kl_host* host, const kl_job* whole) {
  if (((const example_rms_norm_options*)whole->options)->epsilon >= 0) return KL_OK;
  host->set_error(host->self, "options.epsilon is negative or NaN; expected a small positive number, or 0");
  return KL_INVALID;
}

static const kl_operand_declaration kAddOperands[] = {
    [EXAMPLE_ADD_X] = {.name = "x", .dtypes = {KL_F32}},
    [EXAMPLE_ADD_B] = {.name = "b", .flags = KL_OPERAND_BROADCAST, .dtypes = {KL_F32}},
    [EXAMPLE_ADD_Y] = {.name = "y", .access = KL_WRITE, .in_place = 1 << EXAMPLE_ADD_X, .dtypes = {KL_F32}},
};

static const kl_operand_declaration kNormOperands[] = {
    [EXAMPLE_NORM_X] = {.name = "x", .dtypes = {KL_F32}},
    [EXAMPLE_NORM_WEIGHT] = {.name = "weight", .flags = KL_OPERAND_OPTIONAL | KL_OPERAND_BROADCAST, .dtypes = {KL_F32}},
    [EXAMPLE_NORM_Y] = {.name = "y", .access = KL_WRITE, .in_place = 1 << EXAMPLE_NORM_X, .dtypes = {KL_F32}},
};

static const kl_declaration kOperations[] = {
    {.name = "add",
     .operands = kAddOperands,
     .operand_count = EXAMPLE_ADD_OPERANDS,
     .options_bytes = sizeof(example_add_options),
     .run = add},
    {.name = "rms_norm",
     .operands = kNormOperands,
     .operand_count = EXAMPLE_NORM_OPERANDS,
     .uncut_axes = 1 << kLastAxis,
     .options_bytes = sizeof(example_rms_norm_options),
     .check = check_epsilon,
     .run = rms_norm},
};

const kl_addon* kl_addon_entry(uint32_t core_abi) {
  static const kl_addon kAddon = {kOperations, sizeof(kOperations) / sizeof(kOperations[0]), example_cases};
  return core_abi == KL_PLUGIN_ABI ? &kAddon : NULL;
}
