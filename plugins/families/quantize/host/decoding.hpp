// Decoding as a step of another operation.
#pragma once

#include "plugins/host/operations.hpp"

namespace kernlet::plugin {

struct Window {
  i64 first_row;
  i64 rows;
  i64 first_column;  // A multiple of kRunLength.
  i64 columns;
};

// Queues the decoding of that part of `w`.
void decode_window(Backend& backend, const Job& job, const Weights& w, const Window& window, void* y, int dtype,
                   i64 y_stride);

}  // namespace kernlet::plugin
