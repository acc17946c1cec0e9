#include "plugins/host/operations.hpp"

namespace kernlet::plugin {
namespace {

uint32_t choose(const Backend& backend, const Job& job) {
  const int dtype = job.sparse_piece().dtypes[0];
  return choose_kernel(backend, {"sparse_softmax", 0, dtype == KL_I32 ? KL_F32 : dtype, job.call().kernel},
                       [](const Row&) { return std::optional(0); });
}

void run(Backend& backend, const Job& job, uint32_t kernel) {
  const kernels::SoftmaxArguments a{sparse::Unpacker(job).softmax(), job.report()};
  const i64 blocks = a.softmax.batches * divide_up<i64>(a.softmax.pattern.bands(), backend.rows()[kernel]->tile.warps);
  backend.launch(kernel, blocks, &a, job.call().stream, {.overlaps = true});
}

}  // namespace

const Operation kSparseSoftmax{"sparse_softmax", 8, choose, run, nullptr, Options::kOfSparsePiece};

}  // namespace kernlet::plugin
