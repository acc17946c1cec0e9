// The operations that work on each point alone.
#include "plugins/addons/msm/cpu/kernels.hpp"
#include "plugins/addons/msm/kernels/math/conversion.hpp"

namespace kernlet::msm {

void convert_points(const kl_host& host, const kl_job& job, const ConvertArguments& args) {
  const bool is_slow = args.checks == Checks::kSubgroup || args.input_form.is_serialized() || args.copies > 1;
  with_group(MsmJob(JobView(job)).options, [&]<class G>() {
    for_each_index(host, args.rows * args.terms, is_slow ? 8 : 1024, [&](i64 index) {
      const i64 row = index / args.terms;
      convert_point<G>(args, row, index % args.terms, [&](Fault fault, i64 position) {
        host.report(host.self, job.call->report, static_cast<int32_t>(fault), position);
        for (i64 each = row; each < row + args.sharing_rows; ++each)
          __atomic_store_n(&args.totals.of<Xyzz<typename G::Field>>(each).has_fault, 1U, __ATOMIC_RELAXED);
      });
    });
  });
}

kl_status run_convert(const kl_host* host, const kl_job* job) {
  convert_points(*host, *job, MsmJob(JobView(*job)).conversion());
  return KL_OK;
}

kl_status run_generate(const kl_host* host, const kl_job* job) {
  const MsmJob own{JobView(*job)};
  const GenerateArguments args = own.generation();
  with_group(own.options, [&]<class G>() {
    for_each_index(*host, args.rows * args.terms, 8,
                   [&](i64 index) { generate_point<G>(args, index / args.terms, index % args.terms); });
  });
  return KL_OK;
}

}  // namespace kernlet::msm
