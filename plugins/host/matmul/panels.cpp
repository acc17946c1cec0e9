// Matmul by decoded panels.
#include <algorithm>

#include "plugins/host/matmul/launch.hpp"
#include "plugins/host/quantize/decoding.hpp"

namespace kernlet::plugin {
namespace {

constexpr i64 kMostPanelBytes = 63'000'000;

// In cycles of an H100's multiprocessor. Other GPUs differ less in their proportions.
constexpr i64 kProductsPerCycle = 2048;
constexpr i64 kValuesLoadedPerCycle = 20;
constexpr i64 kCyclesBetweenPanels = 8000;

i64 cycles_of(const kernels::Tile& tile, i64 columns) {
  return std::max(columns * tile.tokens * tile.rows / kProductsPerCycle,
                  columns * (tile.tokens / tile.cluster + tile.rows) / kValuesLoadedPerCycle);
}

i64 row_bytes_of(const Job& job) { return job.tensor(0).shape[1] * bytes_of(job.tensor(0).dtype); }

i64 tallest_panel(const Job& job) {
  return std::clamp<i64>(kMostPanelBytes / std::max<i64>(row_bytes_of(job), 1), 1, job.tensor(2).shape[1]);
}

}  // namespace

i64 Panels::scratch_bytes(const Job& job) { return tallest_panel(job) * row_bytes_of(job); }

// A panel's last wave of tiles may be nearly empty, so the tallest panel is not always the best.
Panels::Panels(const Row& row, const Job& job, i64 multiprocessors) {
  const kernels::Tile& tile = row.tile;
  const i64 rows = job.tensor(2).shape[1];
  const i64 unit = i64{tile.rows} * tile.cluster;
  const auto token_tiles = divide_up<i64>(job.tensor(0).shape[0], tile.tokens);
  const i64 tile_cycles = cycles_of(tile, job.tensor(0).shape[1]);
  const auto cost_of = [&](i64 height) {
    const i64 waves =
        divide_up(divide_up(height, unit) * token_tiles, std::max<i64>(multiprocessors / tile.cluster, 1));
    return height == 0 ? 0 : waves * tile_cycles + kCyclesBetweenPanels;
  };
  const i64 tallest = tallest_panel(job);
  rows_ = tallest;
  cost_ = rows / tallest * cost_of(tallest) + cost_of(rows % tallest);
  constexpr int kTrials = 16;
  i64 height = tallest / unit * unit;
  for (int trial = 0; trial < kTrials && height > 0 && tallest < rows; ++trial, height -= unit) {
    const i64 cost = rows / height * cost_of(height) + cost_of(rows % height);
    if (trial > 0 && cost >= cost_) continue;
    rows_ = height;
    cost_ = cost;
  }
}

void Panels::run(Backend& backend, const Job& job, uint32_t kernel, const kernels::MatmulArguments& whole) const {
  for (i64 first = 0; first < whole.rows; first += rows_) {
    kernels::MatmulArguments a = whole;
    a.rows = std::min(rows_, whole.rows - first);
    a.w.parts[kCodes] = job.call().scratch.data;
    a.y = static_cast<u8*>(a.y) + first * bytes_of(a.y_dtype);
    if (a.bias != nullptr) a.bias = static_cast<const u8*>(a.bias) + first * bytes_of(a.bias_dtype);
    if (a.columns > 0) decode_panel(backend, job, whole.w, first, a.rows, job.tensor(0).dtype);
    (backend.rows()[kernel]->kind == Kind::kTiles ? launch_tiles : launch_parts)(backend, job, kernel, a);
  }
}

}  // namespace kernlet::plugin
