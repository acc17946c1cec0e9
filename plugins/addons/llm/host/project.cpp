// Shares project's rows among blocks, and a block's shared memory among x, the partial sums and the buffers.
#include "plugins/addons/llm/host/project.hpp"

#include "plugins/addons/llm/host/kernels.hpp"
#include "plugins/addons/llm/jobs.hpp"

namespace kernlet::plugin {
namespace {

using namespace kernels;

// A gate's second matrix goes with the first.
std::span<ProjectMatrix> shared_matrices(ProjectArguments& a) {
  return {a.matrices, static_cast<size_t>(a.has_gate ? 1 : a.matrix_count)};
}
bool has_floats(const ProjectArguments& a) { return is_float_dtype(a.matrices[0].w.type); }
double bytes_of(const ProjectMatrix& matrix) { return static_cast<double>(matrix.rows) * matrix.row_bytes; }
u32 tallest_block(const ProjectMatrix& matrix) { return matrix.block_rows + (matrix.taller_blocks > 0 ? 1 : 0); }
u32 threads_of(const ProjectSchedule& schedule) {
  return round_up<u32>(schedule.groups * schedule.group_threads, kWarpSize);
}

// Each matrix gets its share of about so many blocks, by its bytes. Gives the most rows in a block.
u32 share_rows(i64 wanted, ProjectArguments& a) {
  double bytes_left = 0;
  for (const ProjectMatrix& matrix : shared_matrices(a)) bytes_left += bytes_of(matrix);
  std::array<u32, kMostProjected> blocks{};
  // The first is usually the largest, and so loses least by taking what rounding has left.
  for (size_t index = shared_matrices(a).size(); index-- > 0;) {
    const ProjectMatrix& matrix = a.matrices[index];
    const auto share = static_cast<i64>(std::ceil(static_cast<double>(wanted) * (bytes_of(matrix) / bytes_left)));
    blocks[index] =
        static_cast<u32>(std::clamp<i64>(std::min<i64>(share, wanted - static_cast<i64>(index)), 1, matrix.rows));
    wanted -= blocks[index];
    bytes_left -= bytes_of(matrix);
  }
  u32 tallest = a.schedule.row_blocks = 0;
  for (size_t index = 0; ProjectMatrix & matrix : shared_matrices(a)) {
    const u32 own = blocks.at(index++);
    matrix.first_block = std::exchange(a.schedule.row_blocks, a.schedule.row_blocks + own);
    matrix.block_rows = matrix.rows / own;
    matrix.taller_blocks = matrix.rows % own;
    tallest = std::max(tallest, tallest_block(matrix));
  }
  return a.has_gate ? 2 * tallest : tallest;
}

// The fewest waves of blocks that leave few multiprocessors idle, and whose blocks have a thread for each row.
void choose_blocks(i64 multiprocessors, u32 groups, ProjectArguments& a) {
  // These two bound the shared memory that is not for weights.
  constexpr u32 kMostSums = 2048;
  constexpr u32 kMostPieces = 192;
  ProjectSchedule& schedule = a.schedule;
  const i64 items = a.items();
  schedule.groups = groups;
  const u32 most_rows =
      std::min({threads_of(schedule), kMostSums / schedule.parts(), groups * (kMostPieces / a.slots)});
  for (i64 waves = divide_up(items, multiprocessors);; waves += 1 + waves / 16) {
    const i64 wanted = waves * multiprocessors / items;
    const u32 rows = share_rows(wanted, a);
    if (rows > most_rows || (8 * wanted * items < 7 * waves * multiprocessors && rows > 2)) continue;
    schedule.sums_pitch = rows | 1;
    // Each group of floats reads x for itself, so there are no more than have rows.
    if (has_floats(a)) schedule.groups = std::min(groups, rows);
    return;
  }
}

// The weights that a multiprocessor takes. From about so many on, multiplying takes longer than starting.
bool is_long(i64 multiprocessors, const ProjectArguments& a) {
  constexpr double kWeights = 240e3;
  double rows = 0;
  for (const ProjectMatrix& matrix : a.matrices) rows += matrix.rows;
  return rows * a.items() * a.slots * a.columns > kWeights * static_cast<double>(multiprocessors);
}

// False if not even `fewest_buffers` fit.
bool lay_out(u32 shared_bytes, u32 window_units, u32 fewest_buffers, ProjectArguments& a) {
  constexpr u32 kFewestBuffers = 3;
  constexpr u32 kStageBytes = 36 << 10;
  constexpr u32 kReserve = 3 << 10;  // For the list of pieces, and their padding.
  ProjectSchedule& schedule = a.schedule;
  schedule.window_units = window_units;
  const u32 sums_bytes = (schedule.parts() + 1) * schedule.sums_pitch * u32{sizeof(float)};
  const u32 window_bytes = has_floats(a) ? 0 : 2 * window_units * u32{sizeof(IntegerRun)};
  const u32 slot_bytes = (shared_bytes - std::min(sums_bytes + window_bytes + kReserve, shared_bytes)) / a.slots;
  u32 stages = schedule.piece_bytes = 0;
  for (ProjectMatrix& matrix : shared_matrices(a)) {
    const u32 turn_bytes = schedule.groups * matrix.row_bytes;
    const u32 turns = std::clamp(slot_bytes / std::max(shared_bytes / kStageBytes, kFewestBuffers) / turn_bytes, 1U,
                                 divide_up(tallest_block(matrix), schedule.groups));
    matrix.stage_rows = turns * schedule.groups;
    matrix.stages = divide_up(tallest_block(matrix), matrix.stage_rows);
    stages = std::max(stages, (a.has_gate ? 2 : 1) * matrix.stages);
    // A stage may start inside a chunk, and an unaligned field reads a word past its end. The slots' rows then lie in
    // the banks as one long row would.
    const u32 skew = a.slots > 1 ? round_up<u32>(matrix.row_bytes, 16) % 128 : 0;
    schedule.piece_bytes = std::max(schedule.piece_bytes, round_up<u32>(turns * turn_bytes + 32, 128) + skew);
  }
  schedule.sums_at = sizeof(ProjectHeader) + sizeof(ProjectPiece) * stages * a.slots;
  schedule.window_at = round_up<u32>(schedule.sums_at + sums_bytes, 16);
  schedule.ring_at = round_up<u32>(schedule.window_at + window_bytes, 128);
  const u32 fitting = (shared_bytes - std::min(schedule.ring_at, shared_bytes)) / a.slots / schedule.piece_bytes;
  schedule.buffers = std::min({fitting, stages, u32{kMostBuffers}});
  return fitting >= std::min(fewest_buffers, stages);
}

// Two blocks of this size share a multiprocessor, of which the driver keeps 1 KiB for each. So do one of these and one
// that is two granules larger, but not two of those. Half of a small shared memory would be too little.
constexpr u32 kSharedGranule = 128;
u32 half_of(u32 all) { return all > 128 << 10 ? (all - 1024) / 2 - kSharedGranule : all; }

// Gives the shared memory that the block may take, from `wanted` up to `all`, or 0 if nothing fits. Wide rows take all
// of it, then pass x through a small window if `has_rounds`, and then do with fewer groups.
u32 fit_block(i64 multiprocessors, u32 groups, u32 wanted, u32 all, bool has_rounds, ProjectArguments& a) {
  constexpr u32 kSmallWindowUnits = 32;
  const u32 units = a.schedule.units;
  for (; groups > 0; groups = a.schedule.groups / 2) {
    choose_blocks(multiprocessors, groups, a);
    // The blocks of several waves overlap each other.
    const u32 share =
        i64{a.schedule.row_blocks} * a.items() > multiprocessors ? std::min(wanted, half_of(all)) : wanted;
    if (lay_out(share, units, 3, a)) return share;
    if (lay_out(all, units, 2, a) ||
        lay_out(all, has_rounds ? std::min(units, kSmallWindowUnits) : units, a.schedule.groups > 1 ? 2 : 1, a))
      return all;
  }
  return 0;
}

// What `choose` keeps of the arguments.
struct ProjectChoice {
  ProjectSchedule schedule;
  ProjectShare shares[kMostProjected];
  i64 blocks;
  u32 shared_bytes;
};

bool follows_project(const Job& job) {
  return (llm::Operands(job).options<kl_llm_project_options>().flags & KL_LLM_FOLLOWS_PROJECT) != 0;
}

void choose_project(const Backend& backend, const Job& job, kl_choice& choice) {
  ProjectArguments a = llm::project_of(llm::Operands(job));
  choice.kernel = choose_kernel<RowKernel>(backend, wanted_for(job), [&](const RowKernel& kernel) {
    return kernel.needs_quads == has_floats(a) ? std::optional(0) : std::nullopt;
  });
  ProjectSchedule& schedule = a.schedule;
  schedule.slot_units = a.columns / (has_floats(a) ? kFloatUnitColumns : kEncodedUnitColumns);
  schedule.units = a.slots * schedule.slot_units;
  schedule.group_threads = round_up<u32>(schedule.units, kPartLanes);

  // Every warp has its own start to make, so only a long stream gets all the threads that a block may have. Without
  // indices it gains more from a whole multiprocessor than from overlapping.
  constexpr u32 kUsualThreads = 256;
  const i64 multiprocessors = backend.host().multiprocessors;
  const bool has_pdl = backend.recipe().has_pdl;
  const bool streams_long = is_long(multiprocessors, a);
  const u32 most_groups = backend.kernel(choice.kernel).threads / schedule.group_threads;
  const u32 groups =
      streams_long ? most_groups : std::min(most_groups, divide_up(kUsualThreads, schedule.group_threads));
  const u32 all = backend.shared_bytes();
  const u32 share = fit_block(multiprocessors, groups, streams_long && !a.indices.exists() ? all : half_of(all), all,
                              !backend.recipe().has_bulk_copy, a);
  if (share == 0) throw wanted_for(job).refusal();
  ProjectChoice chosen{schedule,
                       {a.matrices[0], a.matrices[1], a.matrices[2]},
                       i64{schedule.row_blocks} * a.items(),
                       schedule.ring_at + schedule.buffers * a.slots * schedule.piece_bytes};

  // With PDL, blocks are placed while earlier kernels run, and two of one grid on a multiprocessor would take twice as
  // long to multiply. So all but a tiny grid has a block for each, and the first of a chain is too large for two. Each
  // later one then finds one free place on each, unless small kernels have left gaps. A long stream does not risk that.
  if (has_pdl && chosen.shared_bytes > half_of(all) / 4) {
    const bool is_larger = (streams_long || !follows_project(job)) && chosen.blocks <= multiprocessors && share < all;
    chosen.shared_bytes = share + (is_larger ? 2 * kSharedGranule : 0);
    chosen.blocks = std::max(chosen.blocks, multiprocessors);
  }
  store_state(choice, chosen);
}

void run_project(Backend& backend, const Job& job, const kl_choice& choice) {
  const auto chosen = state_of<ProjectChoice>(choice);
  ProjectArguments a = llm::project_of(llm::Operands(job));
  a.schedule = chosen.schedule;
  for (int i = 0; i < kMostProjected; ++i) static_cast<ProjectShare&>(a.matrices[i]) = chosen.shares[i];
  a.schedule.fetches_early =
      (job.call().flags & KL_CALL_WEIGHTS_READY) != 0 && (!a.indices.exists() || follows_project(job));
  backend.launch(choice.kernel, chosen.blocks, &a, job.stream(),
                 {.use_pdl = true, .threads = threads_of(a.schedule), .shared_bytes = chosen.shared_bytes});
}

}  // namespace

Operation project_operation() { return {.name = "project", .choose = choose_project, .run = run_project}; }

}  // namespace kernlet::plugin
