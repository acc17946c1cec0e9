// Times calls on a session's device.
#pragma once

#include <functional>

#include "core/check/session.hpp"

namespace kernlet::check {

constexpr int64_t kRotatedBytes = 400'000'000;  // Far more than any cache, so that inputs come from memory.
constexpr int64_t kMostScratch = 64'000'000;
constexpr int64_t kPeriod = 4'000'037;  // Of random inputs. It is prime, so no two rows are alike.

enum class Replay : uint8_t { kGraph, kEager };

double median_of(int samples, const std::function<double()>& measure);
double host_seconds(const std::function<void()>& work);

// The median time of `queue`, after a warm-up. A GPU is timed by its own events.
double median_seconds(const Session& session, Replay replay, const std::function<void()>& queue);

}  // namespace kernlet::check
