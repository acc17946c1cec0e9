// Faults in data reach the caller with their cause and place, and spoil only what depends on them.
#include <cmath>
#include <cstring>
#include <limits>

#include "plugins/families/quantize/check/cases.hpp"

namespace kernlet::check {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

enum class Channel : uint8_t { kOwnReport, kSynchronize, kBlockingCall };

void not_finite_case(Suite& suite, const Session& session, int32_t dtype, float bad, Channel channel) {
  constexpr int64_t kFirstBad = 20011;
  const bool nested = channel != Channel::kSynchronize;
  HostArray values = Random(7).normals(dtype, {70000});
  for (const int64_t index : {kFirstBad, kFirstBad + 1, int64_t{69999}}) values.set(index, bad);
  const GuardedArray x(session, {.on_host = channel == Channel::kBlockingCall}, values);
  const GuardedQuantized q(session, {}, describe_quantized(values.tensor(), {.nested = nested}));
  const auto quantize = [&](const kl_call& call) {
    return queue<kl_quantize, kl_quantize_plan>(session, call, x.tensor(), q.view(), nullptr);
  };

  if (channel == Channel::kOwnReport) {
    expect_report(session, KL_CAUSE_NOT_FINITE, kFirstBad, quantize);
  } else {
    kl_status status = quantize(session.call());
    if (channel == Channel::kSynchronize && session.is_gpu()) {
      kl::check(status);
      status = kl_synchronize(session.context(), session.stream());
    }
    expect(status == KL_BAD_DATA &&
               std::string_view(kl_last_error()).find(formatted("element {} ", kFirstBad)) != std::string_view::npos,
           "the status is {} and the message \"{}\"; expected KL_BAD_DATA at element {}", status, kl_last_error(),
           kFirstBad);
  }
  session.synchronize();  // Nothing is left for the context to report.
  const HostArray decoded = dequantize_on_host(suite.reference(), q.read().view(), KL_F32);
  expect(std::isnan(decoded.at(kFirstBad)), "the value decodes to {}; expected NaN", decoded.at(kFirstBad));
  expect(std::isfinite(decoded.at(0)), "a distant value decodes to {}", decoded.at(0));
}

// `first` is the fault to find. One of the other kind follows it in every later row.
void encoder_case(Suite& suite, const Session& session, const Encoding& encoding, float first, float later,
                  uint32_t flags) {
  auto options = sized<kl_quantize_options>();
  options.flags = flags;
  const int64_t columns = round_up<int64_t>(128, format_named(encoding.format).column_multiple);
  const int64_t first_bad = 129 * columns + 77;
  HostArray values = Random(8).normals(KL_BF16, {200, columns});
  for (int64_t index = first_bad; index < values.count(); index += columns)
    values.set(index, index == first_bad ? first : later);
  const GuardedArray x(session, suite.place({}), values);
  const GuardedQuantized q(session, suite.place({}), describe_quantized(values.tensor(), encoding));
  expect_report(session, std::isfinite(first) ? KL_CAUSE_TOO_LARGE : KL_CAUSE_NOT_FINITE, first_bad,
                [&](const kl_call& call) {
                  return queue<kl_quantize, kl_quantize_plan>(session, call, x.tensor(), q.view(), &options);
                });

  const HostQuantized wanted(describe_quantized(values.tensor(), encoding));
  const kl_tensor host_x = values.tensor();
  const kl_quantized host_q = wanted.view();
  expect(kl_quantize(suite.reference(), &host_x, &host_q, &options, nullptr) == KL_BAD_DATA,
         "the reference found no fault");
  expect_same_parts(q.read(), wanted);
  const HostArray decoded = dequantize_on_host(suite.reference(), host_q, KL_F32);
  expect(std::isnan(decoded.at(first_bad)), "the value decodes to {}; expected NaN", decoded.at(first_bad));
  const bool is_spared = !encoding.nested && host_q.block_rows != KL_BLOCK_WHOLE;
  expect(!is_spared || std::isfinite(decoded.at(0)), "a distant value decodes to {}", decoded.at(0));
}

bool has_half_scales(const Encoding& encoding) {
  const bool is_grouped = encoding.format.ends_with("_grouped");
  return encoding.format == "int8" || encoding.format.starts_with('q') || encoding.format.starts_with("iq") ||
         (is_grouped && encoding.scale_dtype == 0);
}

// A table with repeats and no negative entry, and then with a fault.
void own_table_case(Suite& suite, const Session& session) {
  Random random(9);
  HostArray table(KL_F32, {256});
  for (int code = 0; code < 256; ++code) table.set(code, static_cast<float>(std::max(code - 127, 0)) / 128);
  HostArray values(KL_F32, {4099});
  for (int64_t i = 0; i < values.count(); ++i)
    values.set(i, i % 64 == 0 ? 256 : static_cast<float>(random.below(300) - 43));
  const GuardedArray x(session, suite.place({}), values);
  const GuardedArray given(session, suite.place({}), table);
  const GuardedQuantized q(session, suite.place({}), describe_quantized(values.tensor(), {"map8", 64}));
  auto options = sized<kl_quantize_options>();
  options.table = *given.tensor();
  const auto quantize = [&](const kl_call& call) {
    return queue<kl_quantize, kl_quantize_plan>(session, call, x.tensor(), q.view(), &options);
  };

  kl::check(quantize(session.call()));
  session.synchronize();
  const HostQuantized result = q.read();
  expect_same_bytes("the table", result.parts[KL_PART_TABLE], table.bytes);
  for (int64_t i = 0; i < values.count(); ++i) {
    // The entries stand for the even numbers, so an odd one is a tie, and takes the even code.
    const int code = std::to_integer<int>(result.parts[KL_PART_CODES][i]);
    const float miss = std::abs(256 * table.at(code) - std::max(values.at(i), 0.0F));
    expect(miss == 0 || (miss == 1 && code % 2 == 0), "value {} is {} and has code {}", i, values.at(i), code);
  }
  table.set(200, 0.25F);
  table.set(255, kNan);
  given.write(table);
  expect_report(session, KL_CAUSE_BAD_TABLE, 200, quantize);
  const HostArray decoded = dequantize_on_host(suite.reference(), q.read().view(), KL_F32);
  for (int64_t i = 0; i < decoded.count(); ++i)
    expect(std::isnan(decoded.at(i)), "with a faulty table, value {} decodes to {}", i, decoded.at(i));
}

void bad_order_case(Suite& suite, const Session& session, int32_t dtype, const std::string& kernel) {
  constexpr int32_t kColumns = 96;
  Random random(10);
  HostQuantized weights = sample_weights(suite.reference(), random.normals(KL_F32, {5, kColumns}),
                                         {.format = "int4_grouped", .reordered = true}, random);
  HostArray wanted = dequantize_on_host(suite.reference(), weights.view(), dtype);
  for (const auto& [column, stored] : {std::pair{41, kColumns}, {42, -1}, {95, INT32_MAX}}) {
    std::memcpy(&weights.parts[KL_PART_COLUMN_ORDER][sizeof(stored) * column], &stored, sizeof(stored));
    for (int64_t i = column; i < wanted.count(); i += kColumns) wanted.set(i, kNan);
  }
  const GuardedQuantized q(session, suite.place({.exact = true}), weights);
  const GuardedArray y(session, suite.place({}), dtype, wanted.shape);
  expect_report(session, KL_CAUSE_BAD_ORDER, 41, [&](kl_call call) {
    call.kernel = session.call(kernel).kernel;
    return queue<kl_dequantize, kl_dequantize_plan>(session, call, q.view(), y.tensor(), nullptr);
  });
  expect_same_values(y.read(), wanted);
}

}  // namespace

void fault_cases(Suite& suite, const Session& session) {
  for (const int32_t dtype : kFloatTypes) {
    for (const float bad : {kNan, -kInfinity}) {
      for (const Channel channel : {Channel::kOwnReport, Channel::kSynchronize, Channel::kBlockingCall}) {
        suite.run(formatted("quantize {} in {}, report channel {}", bad, dtype_name(dtype), static_cast<int>(channel)),
                  [&] { not_finite_case(suite, session, dtype, bad, channel); });
      }
    }
    suite.run_on_each(kernels_for(session, {"int4_grouped"}, {"dequantize"}),
                      formatted("a column order out of range, to {}", dtype_name(dtype)),
                      [&](const std::string& kernel) { bad_order_case(suite, session, dtype, kernel); });
  }
  for (const Encoding& encoding : awkward_encodings()) {
    if (!can_encode(encoding)) continue;
    for (uint32_t flags = 0; flags <= (can_search(encoding) ? uint32_t{KL_QUANTIZE_SEARCH} : 0); ++flags) {
      const std::string target = formatted("{}{}", encoding.text(), flags != 0 ? " with a search" : "");
      suite.run("quantize NaN to " + target, [&] { encoder_case(suite, session, encoding, -kNan, 1e30F, flags); });
      if (!has_half_scales(encoding)) continue;
      suite.run("quantize 2e8 to " + target, [&] { encoder_case(suite, session, encoding, -2e8F, kInfinity, flags); });
    }
  }
  suite.run("quantize with the caller's table", [&] { own_table_case(suite, session); });
}

}  // namespace kernlet::check
