#include "core/cli/msm.hpp"

#include <nlohmann/json.hpp>

#include "core/cli/output.hpp"
#include "core/files/inputs.hpp"
#include "core/files/mapped_file.hpp"

namespace kernlet::cli {
namespace {

kl_tensor records_of(const files::MappedFile& file, int64_t bytes, const std::string& what) {
  const int64_t size = std::ssize(file.bytes());
  if (size % bytes != 0) file.refuse("it has {} bytes; expected a multiple of {}, for {} in binary", size, bytes, what);
  return host_tensor(const_cast<std::byte*>(file.bytes().data()), KL_U8, {size / bytes, bytes});
}

}  // namespace

kl_msm_options msm_options(const std::string& curve, const std::string& group) {
  const std::vector<std::string> curves = every_curve();
  auto settings = sized<kl_msm_options>();
  settings.curve = KL_MSM_BN254 + static_cast<int32_t>(std::ranges::find(curves, curve) - curves.begin());
  settings.flags = group == "g2" ? KL_MSM_G2 : 0;
  return settings;
}

int msm(const Options& options) {
  constexpr int64_t kProgressSteps = 1000;
  kl_msm_options settings = msm_options(options.curves[0], options.group);
  settings.flags |= options.trusted ? KL_MSM_TRUSTED : 0;
  settings.scalars = KL_MSM_BIG_ENDIAN;
  settings.points = options.point_encoding == "arkworks" ? KL_MSM_ARKWORKS : KL_MSM_GNARK;
  if (options.point_encoding == "zcash") settings.points = KL_MSM_ZCASH;
  settings.output = settings.points;

  const files::MappedFile points(options.input);
  const files::MappedFile scalars(options.scalars);
  std::vector<uint8_t> sum(kl_msm_coordinate_bytes(&settings));
  const kl_tensor operands[] = {
      records_of(scalars, KL_MSM_SCALAR_BYTES, "scalars"),
      records_of(points, std::ssize(sum), formatted("compressed points of {}'s {}", options.curves[0], options.group)),
      host_tensor(sum.data(), KL_U8, {std::ssize(sum)})};
  const int64_t terms = operands[KL_MSM_SUM_POINTS].shape[0];
  if (const int64_t count = operands[KL_MSM_SUM_SCALARS].shape[0]; count != terms)
    scalars.refuse("it has {} scalars, but {} has {} points", count, points.path(), terms);

  const kl::Context context = create_context(options.context);
  {
    struct Progress {
      ProgressBar bar{kProgressSteps};
      int64_t shown = 0;
    } progress;
    auto call = sized<kl_call>();
    call.user = &progress;
    call.progress = [](void* user, auto done, auto total) {
      auto& own = *static_cast<Progress*>(user);
      const auto steps = static_cast<int64_t>(done * kProgressSteps / total);
      own.bar.advance(steps - std::exchange(own.shown, steps));
      return 0;
    };
    const kl_status status = kl_run(context.get(), KL_MSM_SUM, KL_MSM_SUM_OPERANDS, operands, &settings, &call);
    if (const std::string_view error = kl_last_error(); status == KL_BAD_DATA)
      points.refuse("{}", error.substr(error.find(' ') + 1));
    kl::check(status);
  }
  std::string hex;
  for (const uint8_t byte : sum) hex += formatted("{:02x}", byte);
  files::require_inputs_unchanged();
  if (options.json) {
    const Json used = Json::parse(describe(context.get(), "context"));
    print_json({{"curve", options.curves[0]},
                {"group", options.group},
                {"terms", terms},
                {"sum", hex},
                {"device", used["device"]}});
  } else {
    print_line(hex);
  }
  return 0;
}

}  // namespace kernlet::cli
