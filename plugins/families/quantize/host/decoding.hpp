// Decoding as a step of another operation, such as a matmul that works through panels.
#pragma once

#include "plugins/host/operations.hpp"

namespace kernlet::plugin {

// A part of a quantized matrix.
struct Window {
  i64 first_row;
  i64 rows;
  i64 first_column;  // A multiple of kRunLength.
  i64 columns;
};

// Where a window's values go.
struct Panel {
  void* data;  // Aligned to 16 bytes.
  int dtype;
  i64 stride;  // In values.
};

// The kernel that decodes the windows of `w` that have this many columns.
uint32_t choose_panel_decoder(const Backend& backend, const Weights& w, i64 columns, int dtype);

void launch_panel_decoder(Backend& backend, const Job& job, uint32_t kernel, const Weights& w, const Window& window,
                          const Panel& panel);

}  // namespace kernlet::plugin
