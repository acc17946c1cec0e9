#include "core/cli/losses.hpp"

#include <algorithm>
#include <cmath>

#include "core/base/format.hpp"
#include "core/base/text.hpp"
#include "core/cli/architecture.hpp"
#include "core/cli/roles.hpp"

namespace kernlet::cli {
namespace {

std::string percent(double share) { return formatted("{:.2f}%", 100 * share); }

std::string as_xml(std::string_view text) {
  std::string escaped;
  for (const char each : printable(text))
    escaped += each == '<' || each == '>' || each == '&' ? formatted("&#{};", int{each}) : std::string(1, each);
  return escaped;
}

}  // namespace

void Losses::add(const std::string& tensor, int64_t values, double error) {
  Sums& sums = sums_[layer_of(tensor)];
  sums.values += static_cast<double>(values);
  sums.squares += static_cast<double>(values) * error * error;
}

std::vector<Losses::Layer> Losses::layers() const {
  std::map<std::string, double> outputs;
  if (!calibration_.is_null()) {
    for (const auto& [tensor, error] : calibration_["layer_errors"].items()) {
      if (error.is_number()) outputs[layer_of(tensor)] = error;
    }
  }
  std::vector<Layer> all;
  for (const auto& [name, sums] : sums_) {
    const auto found = outputs.find(name);
    all.push_back({name, std::sqrt(sums.squares / sums.values),
                   found != outputs.end() ? std::optional(found->second) : std::nullopt});
  }
  std::ranges::stable_sort(all, {}, [](const Layer& each) {
    return std::pair(without_numbers(each.name), layer_number_of(each.name + "."));
  });
  return all;
}

void Losses::add_to(Json& result) const {
  Json& list = result["layers"] = Json::array();
  for (const Layer& each : layers()) {
    list.push_back({{"name", each.name},
                    {"weight_error", each.weight_error},
                    {"output_error", each.output_error ? Json(*each.output_error) : Json()}});
  }
  result["calibration"] = calibration_;
  if (!calibration_.is_null()) result["calibration"].erase("layer_errors");
}

std::string Losses::summary() const {
  if (calibration_.is_null() || !calibration_["kl_divergence"].is_number()) return "";
  const Json& after = calibration_["perplexity"];
  const Json& before = calibration_["original_perplexity"];
  return formatted("On {} held-out tokens, the KL divergence is {:.5f}{}.",
                   calibration_["held_out_tokens"].get<int64_t>(), calibration_["kl_divergence"].get<double>(),
                   after.is_number() && before.is_number()
                       ? formatted(", and the perplexity {:.3f} from {:.3f}", after.get<double>(), before.get<double>())
                       : "");
}

void Losses::print() const {
  if (calibration_.is_null()) return;
  Table table = {{"layer", "weight error", "output error"}};
  for (const Layer& each : layers())
    table.push_back({each.name, percent(each.weight_error), each.output_error ? percent(*each.output_error) : ""});
  print_line();
  print_table(table);
  print_line(formatted("Calibrated on {} tokens. {}", calibration_["calibration_tokens"].get<int64_t>(), summary()));
}

// A row for each layer, with a bar for each of its errors.
std::string Losses::chart() const {
  constexpr int kTop = 72;
  constexpr int kBarHeight = 12;
  constexpr int kLongestBar = 480;
  constexpr const char* kColours[] = {"#2a6fb0", "#d9822b"};
  const std::vector<Layer> all = layers();
  const int bars = calibration_.is_null() ? 1 : 2;
  double largest = 1e-9;
  size_t longest = 0;
  for (const Layer& each : all) {
    largest = std::max({largest, each.weight_error, each.output_error.value_or(0)});
    longest = std::max(longest, printable(each.name).size());
  }
  const size_t left = 20 + 7 * longest;
  const int row_height = bars * kBarHeight + 6;
  std::string svg = formatted(
      R"(<svg xmlns="http://www.w3.org/2000/svg" width="{}" height="{}" font-family="sans-serif" font-size="11">)"
      "\n"
      R"(<rect width="100%" height="100%" fill="white"/><text x="10" y="22" font-size="15">Relative error by layer</text>)"
      "\n"
      R"(<text x="10" y="40">{}</text><text x="10" y="58"><tspan fill="{}">&#9632;</tspan> Its weights{}</text>)"
      "\n",
      left + kLongestBar + 70, kTop + std::ssize(all) * row_height + 10, summary(), kColours[0],
      bars == 1
          ? ""
          : formatted(R"(<tspan dx="16" fill="{}">&#9632;</tspan> Its output, with the error of the layers before)",
                      kColours[1]));
  int top = kTop;
  for (const Layer& each : all) {
    svg += formatted(R"(<text x="{}" y="{}" text-anchor="end">{}</text>)", left - 8, top + bars * kBarHeight / 2 + 4,
                     as_xml(each.name));
    for (int bar = 0; bar < (each.output_error ? 2 : 1); ++bar) {
      const double error = bar == 0 ? each.weight_error : each.output_error.value_or(0);
      const double length = kLongestBar * error / largest;
      svg += formatted(R"(<rect x="{}" y="{}" width="{:.1f}" height="{}" fill="{}"/><text x="{:.1f}" y="{}">{}</text>)",
                       left, top + bar * kBarHeight, length, kBarHeight - 1, kColours[bar],
                       static_cast<double>(left) + length + 4, top + bar * kBarHeight + 9, percent(error));
    }
    svg += '\n';
    top += row_height;
  }
  return svg + "</svg>\n";
}

}  // namespace kernlet::cli
