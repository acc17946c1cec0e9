// Gathered rows are those of the whole tensor, decoded.
#include <cmath>
#include <cstring>

#include "plugins/families/quantize/check/cases.hpp"

namespace kernlet::check {
namespace {

struct GatherCase {
  int64_t rows;
  int64_t columns;  // Rounded up to what the format needs.
  int64_t count;
  int32_t index_dtype;
  bool has_faults;
  Place place = {};
};

// Under a small limit, the last is cut between indices and between rows.
constexpr GatherCase kGatherCases[] = {
    {5, 64, 0, KL_I32, false},
    {1, 1, 3, KL_I64, false, {.exact = true}},
    {131, 67, 40, KL_I32, true, {.misaligned = true, .exact = true}},
    {1500, 256, 300, KL_I64, true},
};

void gather_and_compare(Suite& suite, const Session& session, const GatherCase& each, const kl_quantized& q,
                        const HostArray& decoded, const std::string& kernel) {
  constexpr int64_t kFirstFault = 17;
  const int32_t dtype = decoded.dtype;
  const int64_t columns = decoded.shape[1];
  Random random(each.count);
  HostArray rows(each.index_dtype, {each.count});
  HostArray wanted(dtype, {each.count, columns});
  const int64_t index_bytes = element_bytes(each.index_dtype);
  const int64_t row_bytes = columns * element_bytes(dtype);
  for (int64_t i = 0; i < each.count; ++i) {
    int64_t row = i == 0 ? each.rows - 1 : random.below(each.rows);
    std::copy_n(decoded.bytes.begin() + row * row_bytes, row_bytes, wanted.bytes.begin() + i * row_bytes);
    if (each.has_faults && i >= kFirstFault && i < kFirstFault + 3) {
      row = std::array{each.rows, int64_t{-1}, int64_t{1} << (8 * index_bytes - 2)}[i - kFirstFault];
      for (int64_t k = 0; k < columns; ++k) wanted.set(i * columns + k, std::nanf(""));
    }
    std::memcpy(&rows.bytes[i * index_bytes], &row, index_bytes);
  }

  const Place place = suite.place(each.place);
  const GuardedArray indices(session, place, rows);
  const GuardedArray y(session, place, dtype, wanted.shape);
  const auto gather = [&](kl_call call) {
    call.kernel = session.call(kernel).kernel;
    return queue<kl_gather, kl_gather_plan>(session, call, &q, indices.tensor(), y.tensor(), nullptr);
  };
  if (each.has_faults) {
    expect_report(session, KL_CAUSE_BAD_INDEX, kFirstFault, gather);
  } else {
    kl::check(gather(session.call()));
  }
  session.synchronize();
  expect_same_values(y.read(), wanted);
}

void run_case(Suite& suite, const Session& session, const GatherCase& each, const Encoding& encoding, int32_t dtype) {
  const int64_t columns = round_up(each.columns, format_named(encoding.format).column_multiple);
  Random random(each.rows);
  const HostQuantized weights = random_bytes({each.rows, columns}, encoding, random);
  const GuardedQuantized q(session, suite.place(each.place), weights);
  gather_and_compare(suite, session, each, *q.view(), dequantize_on_host(suite.reference(), weights.view(), dtype), "");
}

// Its rows have a gap between them.
void plain_case(Suite& suite, const Session& session, const GatherCase& each, int32_t stored_dtype, int32_t dtype,
                const std::string& kernel) {
  const HostArray table = Random(each.rows).normals(stored_dtype, {each.rows, each.columns});
  HostArray converted(dtype, table.shape);
  for (int64_t i = 0; i < table.count(); ++i) converted.set(i, table.at(i));
  const GuardedArray placed(session, suite.place(each.place), table, each.rows % 4);
  auto q = sized<kl_quantized>();
  q.view = *placed.tensor();
  gather_and_compare(suite, session, each, q, converted, kernel);
}

// Only the rows between the indices travel from the host, and they do not start at the first.
void few_rows_case(Suite& suite, const Session& session, const Encoding& encoding) {
  constexpr int64_t kColumns = 256;
  Random random(1);
  const HostQuantized weights = random_bytes({400, kColumns}, encoding, random);
  const HostArray decoded = dequantize_on_host(suite.reference(), weights.view(), KL_F32);
  const int32_t rows[] = {301, 299};
  HostArray wanted(KL_F32, {2, kColumns});
  for (int64_t i = 0; i < wanted.count(); ++i) wanted.set(i, decoded.at(rows[i / kColumns] * kColumns + i % kColumns));
  const HostArray result(KL_F32, wanted.shape);
  const kl_quantized q = weights.view();
  const kl_tensor indices = host_tensor(rows, KL_I32, {2});
  const kl_tensor y = result.tensor();
  kl::check(kl_gather(session.context(), &q, &indices, &y, nullptr, nullptr));
  expect_same_values(result, wanted);
}

}  // namespace

void gather_cases(Suite& suite, const Session& session) {
  size_t turn = 0;
  for (const Encoding& encoding : awkward_encodings()) {
    for (const GatherCase& each : kGatherCases) {
      const int32_t dtype = kFloatTypes[turn++ % 3];
      if (suite.pass().small_only && each.rows > 1000) continue;
      suite.run(
          formatted("gather {} of {} rows of {} to {}", each.count, each.rows, encoding.text(), dtype_name(dtype)),
          [&] { run_case(suite, session, each, encoding, dtype); });
    }
    suite.run("gather two rows of " + encoding.text(), [&] { few_rows_case(suite, session, encoding); });
  }
  for (const int32_t stored_dtype : kFloatTypes) {
    for (const GatherCase& each : kGatherCases) {
      const int32_t dtype = kFloatTypes[turn++ % 3];
      if (suite.pass().small_only && each.rows > 1000) continue;
      suite.run_on_each(
          session.kernels("gather_plain"),
          formatted("gather {} of {} plain rows of {} to {}", each.count, each.rows, dtype_name(stored_dtype),
                    dtype_name(dtype)),
          [&](const std::string& kernel) { plain_case(suite, session, each, stored_dtype, dtype, kernel); });
    }
  }
}

}  // namespace kernlet::check
