#include "plugins/addons/msm/host/method.hpp"

#include <algorithm>
#include <cmath>

namespace kernlet::plugin {
namespace {

// Each is in cycles of a warp's scheduler, as an H100 takes them.
struct Costs {
  Costs(const kl_host& host, const msm::SumJob& sum) {
    const bool is_g2 = (sum.options.flags & KL_MSM_G2) != 0;
    const double limbs = sum.affine_bytes() / (is_g2 ? 16.0 : 8.0);
    const double prime_product = (host.compute_capability >= 70 ? 8.7 : 22) * limbs * limbs;
    const double product = prime_product * (is_g2 ? 3.2 : 1);
    // Four warps share a multiprocessor's bandwidth, of which scattered points get about two thirds.
    const double byte =
        4 * kernels::kWarpSize / (0.66 * (host.memory_bytes_per_cycle > 0 ? host.memory_bytes_per_cycle : 4));
    addition = 9.6 * product;
    affine_addition = std::max(7 * product, 5.5 * sum.affine_bytes() * byte);
    inversion = 35 * prime_product;
    full_bucket = 28 * product;
    // Where the work is cut, memory is short, and fewer buckets leave room for larger pieces.
    any_bucket = sum.affine_bytes() * byte + (sum.is_whole() ? 0 : 20 * product);
    sorting = 40 * byte;
  }

  double addition, affine_addition, inversion, full_bucket, any_bucket, sorting;
};

}  // namespace

SumMethod cheapest_method(const kl_host& host, const msm::SumJob& sum, i64 threads, int fewest_rounds,
                          int most_rounds) {
  // Below so many entries for each thread, the rounds gain too little for their memory. Where that is short, it is
  // better spent on larger pieces.
  const double fewest_for_rounds = sum.is_whole() ? 200 : 1200;
  const Costs costs(host, sum);
  const auto rows = static_cast<double>(sum.rows);
  const auto best_rounds = [&](const msm::Windows& windows) {
    const double digits = rows * static_cast<double>(windows.usual_digits * sum.terms);
    const double full = std::min(digits, rows * windows.usual_buckets());
    const double rest = digits * costs.sorting + rows * windows.usual_buckets() * costs.full_bucket +
                        rows * windows.sets * windows.buckets() * costs.any_bucket - full * costs.addition / 2;
    const int most = digits / static_cast<double>(threads) < fewest_for_rounds ? fewest_rounds : most_rounds;
    std::pair<double, int> best{HUGE_VAL, 0};
    for (int rounds = fewest_rounds; rounds <= most; ++rounds) {
      const double entries = digits + full * ((1 << rounds) - 1) / 2;
      const double sums = entries / (1 << rounds);
      const double inversions = rounds * std::max(static_cast<double>(threads), entries / SumMethod::kMostAtOnce);
      const double cost =
          (entries - sums) * costs.affine_addition + inversions * costs.inversion + sums * costs.addition;
      best = std::min(best, {rest + cost, rounds});
    }
    return best;
  };
  const msm::Windows windows = sum.cheapest_windows([&](const msm::Windows& each) { return best_rounds(each).first; });
  return {windows, best_rounds(windows).second};
}

}  // namespace kernlet::plugin
