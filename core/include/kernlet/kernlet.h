/* The kernlet C API.
 *
 * Rules that hold throughout:
 * - Zero is the default of every field, and a NULL options or call pointer means all defaults.
 * - A struct that begins with `size` may grow. Set it to sizeof the struct. Unknown flags, and non-zero bytes past
 *   the fields that this library knows, are refused.
 * - The caller owns every buffer. The library keeps no pointer after a call, or after the work that it queued.
 */
#ifndef KERNLET_KERNLET_H
#define KERNLET_KERNLET_H

#include <kernlet/addon.h>
#include <kernlet/compress.h>
#include <kernlet/context.h>
#include <kernlet/layers.h>
#include <kernlet/matmul.h>
#include <kernlet/memory.h>
#include <kernlet/optimize.h>
#include <kernlet/plan.h>
#include <kernlet/quantize.h>
#include <kernlet/queue.h>
#include <kernlet/sparse.h>
#include <kernlet/status.h>
#include <kernlet/tensor.h>

#endif
