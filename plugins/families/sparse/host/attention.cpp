// The softmax of sparse rows, and attention in one kernel. A warp takes a band in both.
#include "plugins/families/sparse/host/operations.hpp"
#include "plugins/families/sparse/host/panels.hpp"

namespace kernlet::plugin {
namespace {

template <class Arguments>
void launch_by_bands(Backend& backend, const Job& job, uint32_t kernel, const Arguments& a,
                     const sparse::Pattern& pattern) {
  const i64 blocks = job.sparse_piece().batches.count *
                     divide_up<i64>(pattern.bands(), backend.kernel<SparseKernel>(kernel).tile.warps);
  backend.launch(kernel, blocks, &a, job.call().stream, {.use_pdl = true});
}

uint32_t choose_softmax(const Backend& backend, const Job& job) {
  const int dtype = job.sparse_piece().dtypes[0];
  return choose_kernel<SparseKernel>(backend,
                                     {"sparse_softmax", 0, dtype == KL_I32 ? KL_F32 : dtype, job.call().kernel},
                                     [](const SparseKernel&) { return std::optional(0); });
}

void run_softmax(Backend& backend, const Job& job, uint32_t kernel) {
  const kernels::SoftmaxArguments a{sparse::Unpacker(job).softmax(), job.report()};
  launch_by_bands(backend, job, kernel, a, a.softmax.pattern);
}

uint32_t choose_attention(const Backend& backend, const Job& job) {
  const sparse::Attention a = sparse::Unpacker(job).attention();
  const bool fits = is_arranged(a.q, false, a.depth) && is_arranged(a.k, false, a.depth) &&
                    is_arranged(a.v, false, a.value_depth) &&
                    std::max(a.pattern.rows.whole, a.pattern.columns.whole) <= INT32_MAX;
  return choose_kernel<SparseKernel>(
      backend, {"sparse_attention", 0, a.q.dtype, job.call().kernel}, [&](const SparseKernel& row) {
        return fits && std::max(a.depth, a.value_depth) <= row.tile.columns ? std::optional(row.tile.columns)
                                                                            : std::nullopt;
      });
}

void run_attention(Backend& backend, const Job& job, uint32_t kernel) {
  const kernels::AttentionArguments a{sparse::Unpacker(job).attention(), job.report()};
  launch_by_bands(backend, job, kernel, a, a.attention.pattern);
}

}  // namespace

const Operation kSparseSoftmax{"sparse_softmax", 8, choose_softmax, run_softmax, nullptr, Options::kOfSparsePiece};
const Operation kSparseAttention{"sparse_attention", 10,      choose_attention,
                                 run_attention,      nullptr, Options::kOfSparsePiece};

}  // namespace kernlet::plugin
