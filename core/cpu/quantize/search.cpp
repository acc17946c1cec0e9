// Shares out the search for scales, and the rounding with error feedback.
#include "core/cpu/kernels.hpp"
#include "core/cpu/thread_pool.hpp"
#include "core/cpu/variants/variant.hpp"
#include "core/formats/search/block.hpp"
#include "core/formats/search/columns.hpp"
#include "plugins/families/quantize/jobs.hpp"

namespace kernlet::cpu {
namespace {

constexpr i64 kSearchedPerTask = 8192;

struct SearchBackend : search::Loops {
  static constexpr int kHeld = 256;
  static constexpr int kTeam = 1;
  const Job& job;

  static int rank() { return 0; }
  static void meet() {}
  void report(search::Fault fault, i64 index) const { job.report(static_cast<int32_t>(fault), index); }
};

void search_blocks(const Job& job) {
  const search::BlocksJob blocks = search::blocks_job_of(job);
  const SearchBackend backend{job.variant->search, job};
  parallel_for(job.threads, blocks.blocks(), divide_up(kSearchedPerTask, blocks.q.block_columns),
               [&](i64 begin, i64 end) {
                 search::Lines lines{};
                 for (i64 index = begin; index < end; ++index) search::BlockSearch(backend, blocks, index, lines).run();
               });
}

void round_rows(const Job& job) {
  const search::ColumnsJob columns = search::columns_job_of(job);
  const SearchBackend backend{job.variant->search, job};
  parallel_for(job.threads, columns.q.rows, divide_up<i64>(kSearchedPerTask, columns.count), [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) search::RowRounding(backend, columns, row).run();
  });
}

}  // namespace

template <>
Kernels kernels_of<op::Search>() {
  return {.on_variant = search_blocks};
}

template <>
Kernels kernels_of<op::RoundColumns>() {
  return {.on_variant = round_rows};
}

}  // namespace kernlet::cpu
