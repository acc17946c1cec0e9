// Launches the kernels that lie between a layer's products.
#include "plugins/families/matmul/host/kernels.hpp"
#include "plugins/families/matmul/host/layers.hpp"
#include "plugins/families/matmul/kernels/routing_arguments.hpp"

namespace kernlet::plugin {
namespace {

void choose_only_kernel(const Backend& backend, const Job& job, kl_choice& choice) {
  choice.kernel = choose_kernel(backend, wanted_for(job));
}

kernels::MatrixView view_of(const kl_tensor& matrix) {
  return {matrix.dtype != 0 ? matrix.data : nullptr, matrix.strides[0], matrix.dtype};
}

// A thread takes eight values of each row of `shape`.
void launch_on_rows(Backend& backend, const Job& job, const kl_choice& choice, const kl_tensor& shape,
                    kernels::RowArguments a) {
  a.rows = shape.shape[0];
  a.columns = shape.shape[1];
  const i64 threads = a.rows * divide_up<i64>(a.columns, 8);
  backend.launch(choice.kernel, divide_up<i64>(threads, backend.kernel(choice.kernel).threads), &a, job.stream(),
                 {.use_pdl = true});
}

void apply_gate(Backend& backend, const Job& job, const kl_choice& choice) {
  using Op = op::ApplyGate;
  kernels::RowArguments a{};
  a.from = view_of(job[Op::kGate]);
  a.up = view_of(job[Op::kUp]);
  a.to = view_of(job[Op::kY]);
  a.gate = job.options<Op>();
  launch_on_rows(backend, job, choice, job[Op::kY], a);
}

// `kUnsorted` is the operand whose rows have the choices.
template <class Op, const TensorSlot& kUnsorted>
void move_rows(Backend& backend, const Job& job, const kl_choice& choice) {
  kernels::RowArguments a{};
  a.from = view_of(job[Op::kFrom]);
  a.to = view_of(job[Op::kTo]);
  a.places = job.data<const int>(Op::kPlaces);
  a.routing = job.data<const void>(op::CombineRows::kRouting);
  a.routing_dtype = job[op::CombineRows::kRouting].dtype;
  a.slots = static_cast<int>(job[Op::kPlaces].shape[0] / job[kUnsorted].shape[0]);
  launch_on_rows(backend, job, choice, job[kUnsorted], a);
}

void sort_choices(Backend& backend, const Job& job, const kl_choice& choice) {
  using Op = op::SortChoices;
  const kl_tensor& indices = job[Op::kIndices];
  const kernels::SortArguments a{.indices = indices.data,
                                 .counts = job.data<int>(Op::kCounts),
                                 .places = job.data<int>(Op::kPlaces),
                                 .report = job.report(),
                                 .first_choice = job.axis(Op::kChoices).first,
                                 .choices = static_cast<int>(indices.shape[0]),
                                 .experts = static_cast<int>(job[Op::kCounts].shape[0]),
                                 .wide_indices = indices.dtype == KL_I64};
  backend.launch(choice.kernel, a.experts, &a, job.stream(), {.use_pdl = true});
}

}  // namespace

Operations routing_operations() {
  using namespace op;
  return {
      {.name = ApplyGate::kName, .choose = choose_only_kernel, .run = apply_gate},
      {.name = SortChoices::kName, .choose = choose_only_kernel, .run = sort_choices},
      {.name = SpreadRows::kName, .choose = choose_only_kernel, .run = move_rows<SpreadRows, SpreadRows::kFrom>},
      {.name = CombineRows::kName, .choose = choose_only_kernel, .run = move_rows<CombineRows, CombineRows::kTo>},
  };
}

}  // namespace kernlet::plugin
