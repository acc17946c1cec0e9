#include <cmath>
#include <nlohmann/json.hpp>

#include "core/check/bench.hpp"
#include "core/check/bench/timer.hpp"
#include "core/check/compare.hpp"
#include "core/check/fields.hpp"
#include "core/cli/commands.hpp"
#include "core/cli/output.hpp"

namespace kernlet::cli {

int demo(const Options& options) {
  constexpr int64_t kRows = 2048;
  constexpr int64_t kColumns = 4096;
  constexpr int64_t kTokens = 4;
  constexpr int64_t kSparseColumns = 64;
  constexpr int64_t kFieldLength = 1 << 20;
  const check::Session session(create_context(options.context));
  const kl_call call = session.call();
  check::Random random(1);
  const HostArray weights = random.normals(KL_F16, {kRows, kColumns}, 0.02F);
  const HostArray input = random.normals(KL_F16, {kTokens, kColumns});
  const check::DeviceArray dense(session, weights);
  const check::DeviceQuantized q(session, dense.tensor, {.nested = true});
  const check::DeviceArray decoded(session, KL_F32, weights.shape);
  const check::DeviceArray x(session, input);
  const check::DeviceArray y(session, KL_F16, {kTokens, kRows});

  const auto microseconds = [&](const auto& operation) {
    return 1e6 * check::median_seconds(session, check::Replay::kEager, [&] { kl::check(operation()); });
  };
  const double quantize_us =
      microseconds([&] { return kl_quantize(session.context(), &dense.tensor, &q.view, nullptr, &call); });
  const double dequantize_us =
      microseconds([&] { return kl_dequantize(session.context(), &q.view, &decoded.tensor, nullptr, &call); });
  const double matmul_us =
      microseconds([&] { return kl_matmul(session.context(), &x.tensor, &q.view, &y.tensor, nullptr, &call); });

  HostArray restored = decoded.download(session, 0, weights.count());
  restored.shape = weights.shape;
  const HostArray product = y.download(session, 0, kTokens * kRows);
  const check::ExactProduct exact(input, restored, nullptr);
  exact.expect_close(product);
  const double weight_error = check::relative_error(restored.tensor(), weights.tensor());
  check::expect(weight_error < 0.1, "the decoded weights are {} from the original", weight_error);

  const HostArray field = check::smooth_field(random, KL_F32, kFieldLength);
  const check::DeviceArray values(session, field);
  const check::DeviceArray packed(session, KL_U8, {worst_size(field.tensor())});
  const check::DeviceArray size(session, KL_I64, {1});
  const kl_compress_options bound = compress_options(1e-3, KL_COMPRESS_OF_RANGE);
  const double compress_us = microseconds(
      [&] { return kl_compress(session.context(), 1, &values.tensor, &packed.tensor, &size.tensor, &bound, &call); });
  const double decompress_us =
      microseconds([&] { return decompress_into(session.context(), packed.tensor, values.tensor, {}, &call); });
  const kl_compressed_info stream = describe_compressed(packed.download(session, 0, packed.tensor.shape[0]).bytes);
  check::Distortion distortion(stream);
  distortion.add(field.bytes, values.download(session, 0, kFieldLength).bytes);
  const double ratio = static_cast<double>(field.bytes.size()) / static_cast<double>(stream.stream_bytes);

  const check::Entries entries = check::random_entries(random, kRows, kColumns, 8, [](int64_t) { return 0.05; });
  const std::vector<check::SparseTiming> sparse = check::bench_sparse(session, entries, {.length = kSparseColumns});
  const double spmm_us = sparse.empty() ? NAN : 1e6 * sparse[0].seconds;

  const double optimize_us = 1e6 * check::bench_optimizer(session, KL_RULE_ADAMW, KL_F16, 1, kFieldLength);

  const Json context = session.description();
  if (options.json) {
    print_json({{"device", context["device"]},
                {"backend", context["backend"]},
                {"quantize",
                 {{"us", quantize_us}, {"bytes_before", weights.bytes.size()}, {"bytes_after", stored_bytes(q.view)}}},
                {"dequantize", {{"us", dequantize_us}, {"error", weight_error}}},
                {"matmul", {{"us", matmul_us}, {"error", exact.relative_error(product)}}},
                {"spmm", {{"us", spmm_us}}},
                {"optimize", {{"us", optimize_us}}},
                {"compress", {{"us", compress_us}, {"ratio", ratio}, {"bound", stream.bound}}},
                {"decompress", {{"us", decompress_us}, {"error", distortion.largest_error()}}}});
    return 0;
  }
  print_line(formatted("A {}x{} layer of random f16 weights and a smooth f32 field, on {}:", kRows, kColumns,
                       device_text(context)));
  print_table(
      {{"step", "time", "result"},
       {"quantize to NF4", formatted("{:.0f} us", quantize_us),
        formatted("{} became {}", size_text(weights.bytes.size()), size_text(stored_bytes(q.view)))},
       {"dequantize", formatted("{:.0f} us", dequantize_us),
        formatted("{:.1f}% from the original, which is NF4's own error", 100 * weight_error)},
       {formatted("matmul, {} tokens", kTokens), formatted("{:.0f} us", matmul_us),
        formatted("{:.1e} from float64 on the decoded weights", exact.relative_error(product))},
       {formatted("spmm, {} columns", kSparseColumns), sparse.empty() ? "" : formatted("{:.0f} us", spmm_us),
        sparse.empty() ? "it does not fit the memory" : "exact, for int8 of that shape with 5% of its vectors left"},
       {"AdamW step", formatted("{:.0f} us", optimize_us), formatted("{} values, with 8-bit moments", kFieldLength)},
       {"compress", formatted("{:.0f} us", compress_us),
        formatted("{} became {}, within 1e-3 of the range", size_text(field.bytes.size()),
                  size_text(stream.stream_bytes))},
       {"decompress", formatted("{:.0f} us", decompress_us),
        formatted("the largest error is {:.2e}, and the bound {:.2e}", distortion.largest_error(), stream.bound)}});
  return 0;
}

}  // namespace kernlet::cli
