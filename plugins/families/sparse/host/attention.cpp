#include "plugins/families/sparse/host/attention.hpp"

#include "plugins/families/sparse/host/panels.hpp"

namespace kernlet::plugin {
namespace {

// A warp takes a band.
void launch_by_bands(Backend& backend, const Job& job, uint32_t kernel, const void* arguments,
                     const sparse::Pattern& pattern) {
  const i64 warps = backend.kernel(kernel).threads / kernels::kWarpSize;
  const i64 blocks = job.options<op::OnSparse>().batches.count * divide_up<i64>(pattern.bands(), warps);
  backend.launch(kernel, blocks, arguments, job.stream(), {.use_pdl = true});
}

void choose_softmax(const Backend& backend, const Job& job, kl_choice& choice) {
  const int dtype = sparse::Unpacker(job).softmax().x.dtype;
  choice.kernel = choose_kernel(backend, wanted_for(job, dtype == KL_I32 ? KL_F32 : dtype));
}

void run_softmax(Backend& backend, const Job& job, const kl_choice& choice) {
  const kernels::SoftmaxArguments a{.softmax = sparse::Unpacker(job).softmax(), .report = job.report()};
  launch_by_bands(backend, job, choice.kernel, &a, a.softmax.pattern);
}

// Chooses the kernel with the shortest head that is long enough.
void choose_attention(const Backend& backend, const Job& job, kl_choice& choice) {
  const sparse::Attention a = sparse::Unpacker(job).attention();
  const bool fits = is_arranged(a.q, false, a.depth) && is_arranged(a.k, false, a.depth) &&
                    is_arranged(a.v, false, a.value_depth) &&
                    std::max(a.pattern.rows.whole, a.pattern.columns.whole) <= INT32_MAX;
  choice.kernel = choose_kernel<SparseKernel>(backend, wanted_for(job, a.q.dtype), [&](const SparseKernel& kernel) {
    const int longest_head = std::get<kernels::AttentionTile>(kernel.tile).longest_head;
    return fits && std::max(a.depth, a.value_depth) <= longest_head ? std::optional(longest_head) : std::nullopt;
  });
}

void run_attention(Backend& backend, const Job& job, const kl_choice& choice) {
  const kernels::AttentionArguments a{.attention = sparse::Unpacker(job).attention(), .report = job.report()};
  launch_by_bands(backend, job, choice.kernel, &a, a.attention.pattern);
}

}  // namespace

Operation softmax_operation() {
  return {.name = op::SparseSoftmax::kName, .choose = choose_softmax, .run = run_softmax};
}

Operation attention_operation() {
  return {.name = op::SparseAttention::kName, .choose = choose_attention, .run = run_attention};
}

}  // namespace kernlet::plugin
