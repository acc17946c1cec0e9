// Decoding as a step of another operation.
#pragma once

#include "plugins/host/operations.hpp"

namespace kernlet::plugin {

// Queues the decoding of `rows` rows from `first` on, packed, into the job's scratch.
void decode_panel(Backend& backend, const Job& job, const Weights& w, i64 first, i64 rows, int dtype);

}  // namespace kernlet::plugin
