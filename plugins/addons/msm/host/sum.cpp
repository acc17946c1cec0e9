// A piece of a sum is: digits, a sort by bucket, perhaps rounds of affine additions, accumulate, merge
// the leftovers, and fold the buckets into the totals.
#include "plugins/addons/msm/host/sum.hpp"

#include "plugins/addons/msm/host/method.hpp"

namespace kernlet::plugin {
namespace {

using msm::kEntryUnit;
using msm::ScanArguments;
using msm::SortArguments;

constexpr i64 kLeastRun = 16;  // Of a thread's entries. Shorter ones only make more leftovers.
constexpr i64 kLongRun = 100;  // From there on, more waves of blocks even out the warps' speeds.
constexpr i64 kMostWaves = 8;
constexpr i64 kMostForTeams = 48;  // Of a level's additions, for each multiprocessor.
constexpr i64 kMostExtent = i64{kEntryUnit} << 32;

struct SumState {
  struct {
    u16 convert, digits, count_bins, scatter_bins, sum_tiles, scan_tiles, pair_up, accumulate, merge, fold, finish;
  } kernels;
  msm::Windows windows;
  u32 digit_count;
  u32 bucket_count;
  u32 runs;
  int rounds;
  u32 pair_threads;
  u32 most_groups;
  int fine_bits;  // That a second pass of the sort takes. 0 if there is one pass.
  bool converts;

  // Offsets in scratch. Until the buckets are written, the sort and then pair_up have their place.
  i64 ends, coarse_ends, tickets, tile_sums, entries, buckets, sums, leftovers[2], owners[2], points;
};

u16 kernel_named(const Backend& backend, std::string_view function, int group) {
  for (size_t index = 0; index < backend.kernels().size(); ++index) {
    const auto& kernel = backend.kernel<MsmKernel>(index);
    if ((kernel.group == group || kernel.group == MsmKernel::kEveryGroup) && kernel.function == function)
      return static_cast<u16>(index);
  }
  throw Failure{KL_INTERNAL, "the recipe has no kernel of " + std::string(function)};
}

i64 extent_of(const msm::SumJob& sum) {
  const msm::Table points = sum.given_points();
  return (sum.table_copies() - 1) * points.copy_stride + (sum.rows - 1) * points.row_stride +
         sum.terms * points.term_stride;
}

class SumLauncher {
 public:
  SumLauncher(Backend& backend, const Job& job, const kl_choice& choice)
      : backend_(backend), job_(job), sum_(job), state_(state_of<SumState>(choice)) {}

  void run() const {
    if (sum_.finishes()) {
      const msm::FinishArguments args = sum_.finishing();
      return backend_.launch(state_.kernels.finish, sum_.rows, &args, job_.stream());
    }
    const msm::Table points = sum_.usable_points(
        state_.windows, state_.converts ? job_.scratch(state_.points) : nullptr, [&](msm::ConvertArguments args) {
          args.report = job_.report();
          launch(state_.kernels.convert, args.rows * args.terms, args);
        });
    sort(points);
    accumulate(points);
    fold();
  }

 private:
  [[nodiscard]] u32* words(i64 offset) const { return job_.scratch<u32>(offset); }

  // Gives the number of blocks.
  template <class Arguments>
  u32 launch(uint32_t kernel, i64 threads, const Arguments& args) const {  // NOLINT(modernize-use-nodiscard)
    const i64 blocks = divide_up<i64>(threads, backend_.kernel(kernel).threads);
    backend_.launch(kernel, blocks, &args, job_.stream());
    return static_cast<u32>(blocks);
  }

  void sort_pass(const SortArguments& args, u32 bins, int rounds) const {
    const i64 threads = divide_up<i64>(state_.digit_count, SortArguments::kItems);
    launch(state_.kernels.count_bins, threads, args);
    const ScanArguments scan{args.bins, bins, words(state_.tile_sums), rounds, args.entries};
    const i64 scanning = divide_up<i64>(bins, ScanArguments::kItems);
    if (scanning > backend_.kernel(state_.kernels.scan_tiles).threads) launch(state_.kernels.sum_tiles, scanning, scan);
    launch(state_.kernels.scan_tiles, scanning, scan);
    launch(state_.kernels.scatter_bins, threads, args);
  }

  void sort(const msm::Table& points) const {
    const bool has_two_passes = state_.fine_bits > 0;
    const msm::DigitsArguments digits{.scalars = sum_.scalars(),
                                      .encoding = sum_.scalar_encoding(),
                                      .windows = state_.windows,
                                      .rows = static_cast<u32>(sum_.rows),
                                      .terms = static_cast<u32>(sum_.terms),
                                      .keys = words(has_two_passes ? state_.entries : state_.buckets),
                                      .counters = words(state_.ends),
                                      .counter_count = static_cast<u32>((state_.tile_sums - state_.ends) / 4)};
    launch(state_.kernels.digits, std::max<i64>(sum_.rows * sum_.terms, digits.counter_count / 64), digits);

    SortArguments args{.keys = digits.keys,
                       .pairs = nullptr,
                       .count = state_.digit_count,
                       .pair_count = nullptr,
                       .shift = 1 + state_.fine_bits,
                       .bins = words(state_.coarse_ends),
                       .sorted_pairs = job_.scratch<msm::KeyedEntry>(state_.buckets),
                       .entries = words(state_.entries),
                       .terms = digits.terms,
                       .copies = static_cast<u32>(state_.windows.copies),
                       .sets = static_cast<u32>(state_.windows.sets),
                       .copy_stride = static_cast<u32>(points.copy_stride / kEntryUnit),
                       .row_stride = static_cast<u32>(points.row_stride / kEntryUnit),
                       .term_stride = static_cast<u32>(points.term_stride / kEntryUnit)};
    if (has_two_passes) {
      const u32 coarse_bins = state_.bucket_count >> state_.fine_bits;
      sort_pass(args, coarse_bins, 0);
      args.keys = nullptr;
      args.pairs = args.sorted_pairs;
      args.pair_count = args.bins + coarse_bins - 1;
    }
    args.shift = 1;
    args.bins = words(state_.ends);
    args.sorted_pairs = nullptr;
    sort_pass(args, state_.bucket_count, state_.rounds);
  }

  void accumulate(const msm::Table& points) const {
    const auto leftovers = [&](int side, u32 count) {
      return msm::Leftovers{job_.scratch(state_.leftovers[side]), words(state_.owners[side]), count};
    };
    u8* buckets = job_.scratch(state_.buckets);
    msm::AccumulateArguments args{
        points.data, words(state_.entries),    words(state_.ends), state_.rounds, state_.bucket_count,
        buckets,     leftovers(0, state_.runs)};
    if (state_.rounds > 0) {
      launch(state_.kernels.pair_up, state_.pair_threads,
             msm::PairArguments{args.points, args.entries, args.ends + args.bucket_count - 1, args.rounds,
                                state_.most_groups, buckets, job_.scratch(state_.sums), words(state_.tickets)});
      args.points = job_.scratch(state_.sums);
      args.entries = nullptr;
    }
    launch(state_.kernels.accumulate, state_.runs, args);
    // The first leftover never has an owner.
    int side = 0;
    for (u32 count = state_.runs; count > 1; side = 1 - side)
      count = launch(state_.kernels.merge, count,
                     msm::MergeArguments{buckets, leftovers(side, count), leftovers(1 - side, 0)});
  }

  void fold() const {
    for (int level = 0; level < state_.windows.bits; ++level) {
      const u32 nodes = state_.bucket_count >> std::min(level + 1, state_.windows.bits - 1);
      const u32 additions = nodes * (level + 1);
      const bool is_in_teams = level > 0 && additions <= kMostForTeams * backend_.host().multiprocessors;
      launch(state_.kernels.fold, i64{additions} * (is_in_teams ? msm::kTeam : 1),
             msm::FoldArguments{job_.scratch(state_.buckets), words(state_.ends), state_.windows, level, additions,
                                is_in_teams, sum_.totals()});
    }
  }

  Backend& backend_;
  const Job& job_;
  msm::SumJob sum_;
  SumState state_;
};

}  // namespace

// The counts fit 32 bits, since the core gives no piece more scratch than the declaration's most.
void choose_sum(const Backend& backend, const Job& job, kl_choice& choice) {
  const msm::SumJob sum(job);
  choice.kernel = choose_for_group(backend, job);
  const auto named = [&, group = sum.group()](std::string_view function) {
    return kernel_named(backend, function, group);
  };
  SumState state{};
  state.kernels = {named("convert"),   named("digits"),     named("count_bins"), named("scatter_bins"),
                   named("sum_tiles"), named("scan_tiles"), named("pair_up"),    named("accumulate"),
                   named("merge"),     named("fold"),       named("finish")};
  if (sum.finishes()) return store_state(choice, state);

  const auto wave_of = [&](uint32_t index) {
    return i64{backend.host().multiprocessors} * backend.kernel(index).blocks_per_sm * backend.kernel(index).threads;
  };
  const bool is_forced = job.forced().kernel != nullptr;
  const bool must_pair = is_forced && choice.kernel == state.kernels.pair_up;
  const int fewest_rounds = must_pair ? SumMethod::kUsualRounds : 0;
  const auto [windows, rounds] = cheapest_method(backend.host(), sum, wave_of(state.kernels.pair_up), fewest_rounds,
                                                 is_forced && !must_pair ? 0 : SumMethod::kUsualRounds);
  choice.kernel = rounds > 0 ? state.kernels.pair_up : state.kernels.accumulate;
  const i64 digits = sum.rows * sum.terms * windows.count();
  const i64 buckets = sum.rows * windows.sets * windows.buckets();
  const i64 groups = (digits + std::min(digits, buckets) * ((1 << rounds) - 1)) >> rounds;
  state.windows = windows;
  state.rounds = rounds;
  state.digit_count = static_cast<u32>(digits);
  state.bucket_count = static_cast<u32>(buckets);
  const i64 wave = wave_of(state.kernels.accumulate);
  state.runs = static_cast<u32>(
      std::min(wave * std::clamp<i64>(groups / wave / kLongRun, 1, kMostWaves), divide_up(groups, kLeastRun)));
  if (rounds > 0) {
    const i64 threads = std::min(wave_of(choice.kernel),
                                 round_up<i64>(divide_up(groups, kLeastRun), backend.kernel(choice.kernel).threads));
    state.pair_threads = static_cast<u32>(threads);
    state.most_groups = static_cast<u32>(std::min(SumMethod::kMostAtOnce >> rounds, divide_up(groups, threads)));
  }
  state.fine_bits = windows.bits - 1 > SortArguments::kBinBits ? windows.bits / 2 : 0;
  state.converts = !sum.can_read_in_place(16) || extent_of(sum) > kMostExtent;

  const i64 point_bytes = i64{2} * sum.affine_bytes();
  const i64 scan_tile = i64{backend.kernel(state.kernels.scan_tiles).threads} * ScanArguments::kItems;
  msm::ScratchLayout scratch;
  state.ends = scratch.take(4 * buckets);
  state.coarse_ends = scratch.take(state.fine_bits > 0 ? 4 * (buckets >> state.fine_bits) : 0);
  state.tickets = scratch.take(4);
  state.tile_sums = scratch.take(4 * divide_up(buckets, scan_tile));
  state.entries = scratch.take(4 * (groups << rounds));
  const i64 pairing = i64{state.pair_threads} * (state.most_groups << rounds) * 3 / 4 * sum.affine_bytes();
  state.buckets = scratch.take(std::max({buckets * point_bytes, digits * (state.fine_bits > 0 ? 8 : 4), pairing}));
  state.sums = scratch.take(rounds > 0 ? groups * sum.affine_bytes() : 0);
  for (const int side : {0, 1}) {
    const i64 count = side == 0 ? state.runs : divide_up<i64>(state.runs, backend.kernel(state.kernels.merge).threads);
    state.leftovers[side] = scratch.take(count * point_bytes);
    state.owners[side] = scratch.take(4 * count);
  }
  state.points = scratch.take(state.converts ? sum.converted_bytes(state.windows) : 0);
  choice.scratch_bytes = scratch.size;
  store_state(choice, state);
}

void run_sum(Backend& backend, const Job& job, const kl_choice& choice) { SumLauncher(backend, job, choice).run(); }

}  // namespace kernlet::plugin
