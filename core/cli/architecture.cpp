#include "core/cli/architecture.hpp"

namespace kernlet::cli {
namespace {

struct Fact {
  enum Kind : uint8_t { kTypes, kRenamed, kKept, kFloats } kind;
  const char* name;
  const char* loaded = nullptr;
};

constexpr Fact kFacts[] = {
#define TYPES(types) {Fact::kTypes, types},
#define RENAMED(saved, loaded) {Fact::kRenamed, saved, loaded},
#define KEPT(saved) {Fact::kKept, saved},
#define FLOATS(loaded) {Fact::kFloats, loaded},
#include "core/cli/architectures.def"
#undef TYPES
#undef RENAMED
#undef KEPT
#undef FLOATS
};

bool is_number(const std::string& component) { return component.find_first_not_of("0123456789") == std::string::npos; }

bool ends_with_components(const std::string& name, const std::string& end) {
  return name == end || name.ends_with("." + end);
}

// Each # takes the next number of `source`.
std::string with_numbers(const std::string& form, const std::string& source) {
  const std::vector<std::string> own = split(source, '.');
  std::vector<std::string> components = split(form, '.');
  auto next = own.begin();
  for (std::string& component : components) {
    next = std::find_if(next, own.end(), is_number);
    if (component == "#" && next != own.end()) component = *next++;
  }
  return join(components, ".");
}

}  // namespace

std::string without_numbers(const std::string& name) {
  std::vector<std::string> components = split(name, '.');
  std::ranges::replace_if(components, is_number, "#");
  return join(components, ".");
}

Architecture::Architecture(const files::ModelConfig& config) {
  bool applies = false;
  for (const Fact& fact : kFacts) {
    if (fact.kind == Fact::kTypes) {
      applies =
          std::ranges::any_of(split(fact.name, ' '), [&](const auto& type) { return config.types.contains(type); });
    } else if (applies && fact.kind == Fact::kRenamed) {
      renamed_.emplace_back(fact.name, fact.loaded);
    } else if (applies) {
      (fact.kind == Fact::kKept ? kept_ : floats_).emplace_back(fact.name);
    }
  }
  std::ranges::stable_sort(renamed_, std::greater(), [](const auto& names) { return names.first.size(); });
}

std::vector<std::string> Architecture::renamed(const std::string& part) const {
  std::vector<std::string> parts;
  size_t longest = 0;
  for (const auto& [saved, loaded] : renamed_) {
    if (saved.size() < longest || !ends_with_components(part, saved)) continue;
    longest = saved.size();
    parts.push_back(part.substr(0, part.size() - saved.size()) + loaded);
  }
  return parts.empty() ? std::vector{part} : parts;
}

std::vector<std::string> Architecture::loaded_names(const std::string& module) const {
  const std::string form = without_numbers(module);
  const size_t number = form.find('#');
  if (number == std::string::npos) return renamed(module);
  // A renaming that changes later numbers spells them out.
  const std::string spelled = "#" + module.substr(std::min(module.find('.', number), module.size()));
  const std::vector<std::string> tails = renamed(renamed(spelled)[0] != spelled ? spelled : form.substr(number));
  std::vector<std::string> names;
  for (const std::string& head : renamed(form.substr(0, number + 1))) {
    for (const std::string& tail : tails) names.push_back(with_numbers(head + tail.substr(1), module));
  }
  return names;
}

bool Architecture::needs_floats(const std::string& module) const {
  const auto is_among = [](const std::vector<std::string>& ends, const std::string& form) {
    return std::ranges::any_of(ends, [&](const std::string& end) { return ends_with_components(form, end); });
  };
  return is_among(kept_, without_numbers(module)) ||
         std::ranges::any_of(loaded_names(module),
                             [&](const std::string& name) { return is_among(floats_, without_numbers(name)); });
}

}  // namespace kernlet::cli
