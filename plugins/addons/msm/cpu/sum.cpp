// Pippenger's method on the CPU. A task is one set of buckets for some of a row's terms. It sorts their digits, and
// then meets the buckets from the heaviest down, so it keeps only running sums and no bucket.
#include <algorithm>
#include <atomic>
#include <mutex>
#include <numeric>

#include "plugins/addons/msm/cpu/affine_batch.hpp"
#include "plugins/addons/msm/cpu/kernels.hpp"
#include "plugins/addons/msm/kernels/math/conversion.hpp"

namespace kernlet::msm {
namespace {

constexpr i64 kBatchPoints = 2048;
constexpr i64 kMostTaskDigits = i64{1} << 24;

struct CpuPlan {
  CpuPlan(const kl_host& host, const SumJob& sum) {
    const i64 threads = std::max<i64>(host.multiprocessors, 1);
    // In products, for the thread that gets the most tasks.
    const auto cost_with = [&](const Windows& each, i64 cuts) {
      constexpr double kAddition = 7;
      constexpr double kBucket = 19;
      const i64 sets = each.usual_sets;
      const double additions = static_cast<double>(each.usual_digits * sum.terms) / static_cast<double>(sets * cuts);
      return static_cast<double>(divide_up(sum.rows * sets * cuts, threads)) *
             (kAddition * additions + kBucket * each.usual_buckets() / each.usual_sets);
    };
    double least = 0;
    for (i64 cuts = 1; cuts <= std::min(2 * threads, sum.terms); cuts += divide_up<i64>(cuts, 4)) {
      double own = 0;
      const Windows best = sum.cheapest_windows([&](const Windows& each) {
        const double cost = cost_with(each, cuts);
        own = own == 0 ? cost : std::min(own, cost);
        return cost;
      });
      if (cuts == 1 || own < least) least = own, windows = best, task_terms = divide_up(sum.terms, cuts);
    }
    task_terms = std::min(task_terms, kMostTaskDigits / windows.copies);
    parts = divide_up(sum.terms, task_terms);
    tasks = sum.rows * windows.sets * parts;
    workers = std::min(threads, tasks);
    batch_points = std::min(kBatchPoints, task_terms * windows.copies);

    ScratchLayout own;
    ends = own.take(i64{4} * (windows.buckets() + 1));
    entries = own.take(4 * task_terms * windows.copies);
    batch = own.take(batch_points * sum.affine_bytes());
    magnitudes = own.take(4 * batch_points);
    pairs = own.take(batch_points / 2 * (sum.affine_bytes() + 8));
    worker_bytes = own.size;
    ScratchLayout all;
    all.take(workers * worker_bytes);
    converts_scalars = sum.scalar_encoding() == ScalarEncoding::kMontgomery;
    converts_points = !sum.can_read_in_place(kAlignment);
    scalars = all.take(converts_scalars ? sum.rows * sum.terms * Scalar::kBytes : 0);
    points = all.take(converts_points ? sum.converted_bytes(windows) : 0);
    bytes = all.size;
  }

  Windows windows{};
  i64 task_terms = 0, parts, tasks, workers, batch_points;
  bool converts_scalars, converts_points;
  i64 ends, entries, batch, magnitudes, pairs, worker_bytes;  // In a worker's scratch.
  i64 scalars, points, bytes;
};

template <class G>
class Worker {
 public:
  using Field = typename G::Field;
  using Point = Xyzz<Field>;

  Worker(const CpuPlan& plan, u8* scratch, const Table& scalars, ScalarEncoding encoding, const Table& points)
      : windows_(plan.windows),
        batch_points_(plan.batch_points),
        scalars_(scalars),
        encoding_(encoding),
        points_(points),
        ends_(reinterpret_cast<u32*>(scratch + plan.ends)),
        entries_(reinterpret_cast<u32*>(scratch + plan.entries)),
        batch_{reinterpret_cast<Affine<Field>*>(scratch + plan.batch),
               reinterpret_cast<u32*>(scratch + plan.magnitudes),
               reinterpret_cast<typename AffineBatch<Field>::Pair*>(scratch + plan.pairs)} {}

  Point sum_of(i64 row, int set, i64 first, i64 count) {
    constexpr u32 kAhead = 12;
    sort(row, set, first, count);
    const auto point_of = [&](u32 entry) {
      return points_.at(row, first + (entry >> kTermShift), static_cast<int>(entry / 2 % KL_MSM_MOST_COPIES));
    };
    Point running{};
    Point total{};
    u32 level = 0;  // The total has every running sum above this magnitude.
    u32 magnitude = windows_.buckets();
    for (u32 at = ends_[magnitude]; at > 0;) {
      for (batch_.count = 0; at > 0 && batch_.count < batch_points_;) {
        const u32 entry = entries_[--at];
        while (at < ends_[magnitude - 1]) --magnitude;
        const u8* ahead = point_of(entries_[at - std::min(at, kAhead)]);
        for (size_t offset = 0; offset <= sizeof(Affine<Field>); offset += 48) __builtin_prefetch(ahead + offset);
        const auto& point = *reinterpret_cast<const Affine<Field>*>(point_of(entry));
        if (point.is_infinity()) continue;
        batch_.points[batch_.count] = {point.x, select(entry % 2 != 0, negated(point.y), point.y)};
        batch_.magnitudes[batch_.count++] = magnitude;
      }
      batch_.shrink();
      for (int i = 0; i < batch_.count; ++i) {
        for (; level > batch_.magnitudes[i]; --level) add_to(total, running);
        level = batch_.magnitudes[i];
        add_to(running, batch_.points[i]);
      }
    }
    for (; level > 0; --level) add_to(total, running);
    return total;
  }

 private:
  // An entry has its term above these bits, then its copy, and then its sign.
  static constexpr int kTermShift = 7;
  static_assert(2 * KL_MSM_MOST_COPIES == 1 << kTermShift);

  // Afterwards the entries of magnitude m end at ends_[m].
  void sort(i64 row, int set, i64 first, i64 count) {
    const auto for_each_digit = [&](const auto& visit) {
      for (i64 term = 0; term < count; ++term) {
        const Scalar scalar = read_scalar<G>(scalars_.at(row, first + term), encoding_);
        for (int copy = 0; copy < windows_.copies; ++copy) {
          const int digit = windows_.digit(scalar, copy, set);
          if (digit != 0)
            visit(ends_[std::abs(digit)], static_cast<u32>(term) << kTermShift | copy << 1 | (digit < 0 ? 1 : 0));
        }
      }
    };
    u32* const last = ends_ + windows_.buckets() + 1;
    std::fill(ends_, last, 0);
    for_each_digit([](u32& counter, u32) { ++counter; });
    std::exclusive_scan(ends_, last, ends_, 0U);
    for_each_digit([&](u32& place, u32 entry) { entries_[place++] = entry; });
  }

  Windows windows_;
  i64 batch_points_;
  Table scalars_;
  ScalarEncoding encoding_;
  Table points_;
  u32* ends_;
  u32* entries_;
  AffineBatch<Field> batch_;
};

template <class G>
void add_terms(const kl_host& host, const kl_job& job, const SumJob& sum) {
  using Point = Xyzz<typename G::Field>;
  const CpuPlan plan(host, sum);
  u8* const scratch = static_cast<u8*>(job.call->scratch.data);
  const Table points = sum.usable_points(plan.windows, plan.converts_points ? scratch + plan.points : nullptr,
                                         [&](const ConvertArguments& args) { convert_points(host, job, args); });
  Table scalars = sum.scalars();
  if (plan.converts_scalars) {
    const Table plain{scratch + plan.scalars, 0, sum.terms * Scalar::kBytes, Scalar::kBytes};
    for_each_index(host, sum.rows * sum.terms, 4096, [&](i64 index) {
      const i64 row = index / sum.terms;
      const i64 term = index % sum.terms;
      store_little_endian(plain.at(row, term), read_scalar<G>(scalars.at(row, term), ScalarEncoding::kMontgomery));
    });
    scalars = plain;
  }

  const ScalarEncoding encoding = plan.converts_scalars ? ScalarEncoding::kLittleEndian : sum.scalar_encoding();
  std::atomic<i64> next = 0;
  std::mutex adding;
  for_each_index(host, plan.workers, 1, [&](i64 index) {
    Worker<G> worker(plan, scratch + index * plan.worker_bytes, scalars, encoding, points);
    for (i64 task = next++; task < plan.tasks; task = next++) {
      const i64 first = task % plan.parts * plan.task_terms;
      const auto set = static_cast<int>(task / plan.parts % plan.windows.sets);
      const i64 row = task / plan.parts / plan.windows.sets;
      const Point own = worker.sum_of(row, set, first, std::min(plan.task_terms, sum.terms - first));
      const std::lock_guard lock(adding);
      add_to(sum.totals().of<Point>(row).slots[plan.windows.first_bit(set)], own);
    }
  });
}

template <class G>
void finish_rows(const kl_host& host, const SumJob& sum) {
  using Point = Xyzz<typename G::Field>;
  const FinishArguments args = sum.finishing();
  for_each_index(host, sum.rows, 1, [&](i64 row) {
    Point whole{};
    for (int slot = kDigitBits - 1; slot >= 0; --slot) {
      double_point(whole);
      add_to(whole, args.totals.of<Point>(row).slots[slot]);
    }
    write_sum<G>(args, row, to_affine(whole));
  });
}

}  // namespace

uint64_t scratch_of_sum(const kl_host* host, const kl_job* job) {
  const SumJob sum{JobView(*job)};
  return sum.finishes() ? 0 : CpuPlan(*host, sum).bytes;
}

kl_status run_sum(const kl_host* host, const kl_job* job) {
  const SumJob sum{JobView(*job)};
  with_group(sum.options,
             [&]<class G>() { sum.finishes() ? finish_rows<G>(*host, sum) : add_terms<G>(*host, *job, sum); });
  return KL_OK;
}

}  // namespace kernlet::msm
