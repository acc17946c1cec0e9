#include "core/check/bench.hpp"
#include "core/check/bench/timer.hpp"
#include "core/check/compare.hpp"
#include "core/formats/sparse/elements.hpp"

namespace kernlet::check {
namespace {

constexpr int kSparseCallsInGraph = 10;
constexpr double kLongCall = 2e-3;  // It is timed once.

// Of a pattern and three arrays: the sparse values or SDDMM's a, b, and the output.
kl_status multiply(kl_context* context, kl_sparse pattern, const std::array<kl_tensor, 3>& arrays, bool is_sampled,
                   const kl_call* call) {
  const auto& [a, b, c] = arrays;
  pattern.values = is_sampled ? c : a;
  return is_sampled ? kl_sddmm(context, &a, &b, &pattern, nullptr, call)
                    : kl_spmm(context, &pattern, &b, &c, nullptr, call);
}

Shape output_shape(const Entries& entries, const SparseProblem& problem) {
  return problem.is_sampled ? Shape{entries.count(), entries.vector_length} : Shape{entries.rows, problem.length};
}

// By the CPU. They are the end of the whole output.
HostArray last_outputs(const Entries& all, const HostArray& a, const HostArray& b, const SparseProblem& problem,
                       int32_t dtype) {
  const int64_t first = std::max<int64_t>(all.bands() - 2, 0);
  Entries last{all.rows - first * all.vector_length,
               all.columns,
               all.vector_length,
               {},
               {all.indices.begin() + all.offsets[first], all.indices.end()}};
  for (int64_t band = first; band <= all.bands(); ++band)
    last.offsets.push_back(all.offsets[band] - all.offsets[first]);
  const Shape of_a = {problem.is_sampled ? last.rows : last.count(), a.shape[1]};
  const HostArray output(dtype, output_shape(last, problem));
  const kl_tensor end_of_a = host_tensor(std::span(a.bytes).last(packed_bytes(a.dtype, of_a)).data(), a.dtype, of_a);
  kl::check(multiply(cpu_context().get(), last.with({}), {end_of_a, b.tensor(), output.tensor()}, problem.is_sampled,
                     nullptr));
  return output;
}

// The log names each kernel that runs.
std::string kernel_run_by(const std::function<void()>& call) {
  std::string name;
  kl_set_log(
      "trace",
      [](void* user, int32_t level, const char* text) {
        if (level == KL_LOG_TRACE) *static_cast<std::string*>(user) = text;
      },
      &name);
  const std::unique_ptr<std::string, void (*)(std::string*)> restorer(
      &name, [](std::string*) { kl_set_log(nullptr, nullptr, nullptr); });
  call();
  return name;
}

double seconds_of(const Session& session, const std::function<void()>& queue) {
  session.synchronize();
  const double once = host_seconds([&] {
    queue();
    session.synchronize();
  });
  if (!session.is_gpu() || once > kLongCall) return once;
  const double all = median_seconds(session, Replay::kGraph, [&] {
    for (int i = 0; i < kSparseCallsInGraph; ++i) queue();
  });
  return all / kSparseCallsInGraph;
}

}  // namespace

std::vector<SparseTiming> bench_sparse(const Session& session, const Entries& entries, const SparseProblem& problem) {
  const bool is_wide = sparse::bits_in(problem.a_dtype) + sparse::bits_in(problem.b_dtype) > 24;
  const int32_t c_dtype = !sparse::is_integer(problem.a_dtype) ? problem.a_dtype : is_wide ? KL_I64 : KL_I32;
  const Shape of_a =
      problem.is_sampled ? Shape{entries.rows, problem.length} : Shape{entries.count(), entries.vector_length};
  const Shape of_b = {entries.columns, problem.length};
  const Shape of_c = output_shape(entries, problem);
  const int64_t room = bench_room(session) - packed_bytes(problem.a_dtype, of_a) - packed_bytes(problem.b_dtype, of_b) -
                       packed_bytes(c_dtype, of_c) - 8 * (entries.bands() + entries.count());
  if (room <= 0) return {};

  Random random(1);
  const HostArray a = random_array(random, problem.a_dtype, of_a);
  const HostArray b = random_array(random, problem.b_dtype, of_b);
  const HostArray wanted = last_outputs(entries, a, b, problem, c_dtype);
  const auto on_device = [&](const std::vector<int64_t>& all) {
    return DeviceArray(
        session, array_of(entries.count() > INT32_MAX ? KL_I64 : KL_I32, {std::ssize(all)}, {all.begin(), all.end()}));
  };
  const DeviceArray placed[] = {
      on_device(entries.offsets), on_device(entries.indices), {session, a}, {session, b}, {session, c_dtype, of_c}};
  kl_sparse pattern = entries.with({});
  pattern.offsets = placed[0].tensor;
  pattern.indices = placed[1].tensor;
  const DeviceArray& c = placed[4];
  const int64_t scratch_bytes = session.is_gpu() ? std::min(room, kMostScratch) : 0;
  const kl::Memory scratch = allocate(session, scratch_bytes);

  std::vector<std::string> kernels =
      problem.every_kernel ? session.kernels(problem.is_sampled ? "sddmm" : "spmm") : std::vector<std::string>{};
  kernels.insert(kernels.begin(), "");
  std::vector<SparseTiming> timings;
  for (const std::string& kernel : kernels) {
    kl_call call = session.call(kernel);
    call.scratch = {scratch.get(), static_cast<uint64_t>(scratch_bytes)};
    const auto queue = [&] {
      kl::check(multiply(session.context(), pattern, {placed[2].tensor, placed[3].tensor, c.tensor}, problem.is_sampled,
                         &call));
    };
    const int64_t first_checked = element_count(of_c) - wanted.count();
    session.copy(HostArray(c_dtype, {wanted.count()}).tensor(), c.part(first_checked, wanted.count()));
    std::string name;
    try {
      name = kernel_run_by(queue);
    } catch (const Error& error) {
      if (error.status() != KL_UNSUPPORTED || kernel.empty()) throw;
      continue;
    }
    const double seconds = seconds_of(session, queue);
    const Numbers exact = numbers_of(wanted);
    const double error = relative_error(numbers_of(c.download(session, first_checked, wanted.count())), exact);
    expect(error <= (sparse::is_integer(c_dtype) ? 0 : 1e-5 + 2 * rounding_of(c_dtype, 1)),
           "{} is {} from the reference", name, error);
    timings.push_back({name, kernel.empty(), seconds});
  }
  return timings;
}

}  // namespace kernlet::check
