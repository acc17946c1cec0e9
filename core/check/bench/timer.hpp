// Times calls on a session's device.
#pragma once

#include <functional>

#include "core/check/session.hpp"

namespace kernlet::check {

enum class Replay : uint8_t { kGraph, kEager };

double median_of(int samples, const std::function<double()>& measure);
double host_seconds(const std::function<void()>& work);

// The median time of `queue`, after a warm-up. A GPU is timed by its own events.
double median_seconds(const Session& session, Replay replay, const std::function<void()>& queue);

}  // namespace kernlet::check
