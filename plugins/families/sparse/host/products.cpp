// SpMM and SDDMM: chooses a kernel and its route. The family's table is at the end.
#include "plugins/families/sparse/host/attention.hpp"
#include "plugins/families/sparse/host/launch.hpp"

namespace kernlet::plugin {
namespace {

template <class Op>
SparseProblem problem_of(const Job& job) {
  constexpr bool kIsSampled = std::is_same_v<Op, op::Sddmm>;
  const sparse::Unpacker unpacker(job);
  sparse::Product p = kIsSampled ? unpacker.sddmm() : unpacker.spmm();
  // The kernels for 2:4 take b by columns, and one packed column is that too.
  if (p.pattern.is_two_of_four && p.length == 1 && !p.b.by_columns && 8 * p.b.pitch == sparse::bits_in(p.b.dtype)) {
    p.b.by_columns = true;
    p.b.pitch *= p.pattern.columns.count;
  }
  return {.whole = p, .is_sampled = kIsSampled};
}

template <class Op>
void add_product_key(const Job& job, ChoiceKey& key) {
  const sparse::Product p = problem_of<Op>(job).whole;
  const sparse::Pattern& pattern = p.pattern;
  key.add(p.batches, p.length, pattern.bands(), pattern.rows.count, pattern.rows.whole, pattern.columns.count,
          pattern.columns.whole, pattern.entries.whole, pattern.vector_shift, pattern.is_two_of_four);
  for (const sparse::Matrices& each : {p.a, p.b})
    key.add(ChoiceKey::offset_of(each.data), each.pitch, each.batch_pitch, each.dtype, each.by_columns);
}

uint32_t general_spmm_for(const Backend& backend, const SparseProblem& problem) {
  return choose_kernel<SparseKernel>(backend, {.operation = op::Spmm::kName}, [&](const SparseKernel& kernel) {
    return kernel.kind == SparseKind::kGeneral && route_for(kernel, problem) ? std::optional(0) : std::nullopt;
  });
}

uint32_t helper_for(const Backend& backend, const SparseKernel& kernel, const SparseProblem& problem,
                    const SparseRoute& route) {
  const auto of_type = [&](std::string_view function, int dtype) {
    return choose_kernel(backend, {.operation = "", .dtype = dtype}, [&](const KernelInfo& each) {
      return each.function == function ? std::optional(0) : std::nullopt;
    });
  };
  if (has_runs(kernel)) return of_type("join_runs", kernel.dtype == KL_F64 ? KL_F64 : KL_F32);
  if (kernel.kind == SparseKind::kSlabs) return backend.helper("pack_bands");
  if (kernel.kind == SparseKind::kStream) return backend.helper("add_parts");
  if (!is_tiled(kernel)) return 0;
  if (problem.is_sampled) return backend.helper("sample_panel");
  if (!route.copies_a) return 0;
  return kernel.is_two_of_four ? of_type("widen_values", kernel.dtype) : backend.helper("expand_bands");
}

template <class Op>
void choose_product(const Backend& backend, const Job& job, kl_choice& choice) {
  const SparseProblem problem = problem_of<Op>(job);
  choice.kernel = choose_kernel<SparseKernel>(backend, wanted_for(job), [&](const SparseKernel& kernel) {
    const std::optional route = route_for(kernel, problem);
    return route ? std::optional(estimate(kernel, problem, *route, backend.host().multiprocessors)) : std::nullopt;
  });

  const auto& kernel = backend.kernel<SparseKernel>(choice.kernel);
  SparsePlan plan{.route = route_for(kernel, problem).value_or(SparseRoute{})};
  if (plan.route.copies_a || plan.route.copies_b) plan.arrange_lines = backend.helper("arrange_lines");
  plan.helper = helper_for(backend, kernel, problem, plan.route);
  if (marks_bands(kernel, problem)) plan.general = general_spmm_for(backend, problem);
  choice.scratch_bytes = plan.route.scratch_bytes;
  store_state(choice, plan);
}

template <class Op>
void run_product(Backend& backend, const Job& job, const kl_choice& choice) {
  launch_sparse_product(backend, job, choice.kernel, state_of<SparsePlan>(choice), problem_of<Op>(job));
}

template <class Op>
Operation product_operation() {
  return {.name = Op::kName, .choose = choose_product<Op>, .run = run_product<Op>, .key = add_product_key<Op>};
}

}  // namespace

Operations sparse_operations() {
  return {product_operation<op::Spmm>(), product_operation<op::Sddmm>(), softmax_operation(), attention_operation()};
}

}  // namespace kernlet::plugin
