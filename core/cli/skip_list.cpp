// An entry matches a module whose loaded name ends with it. It also matches as a regular expression, from the name's
// start to the end of any component. A loaded name may differ from the saved one, most often in its first components,
// so a kept module gets two entries: its saved name, and the shortest end of it that no quantized module has.
#include "core/cli/skip_list.hpp"

#include <set>

#include "core/cli/layers.hpp"

namespace kernlet::cli {
namespace {

// Heads that are in no file, since they share the embedding's weights or since the loading class adds them.
constexpr const char* kAbsentHeads[] = {"lm_head",
                                        "embed_out",
                                        "proj_out",
                                        "output_projection",
                                        "vocab_projector",
                                        "generator_lm_head",
                                        "cls.predictions.decoder",
                                        "predictions.decoder",
                                        "score",
                                        "classifier",
                                        "pre_classifier",
                                        "classification_head",
                                        "qa_outputs",
                                        "pooler.dense"};

// One entry for all, since transformers tries each entry on each module.
constexpr const char* kEveryExpert = R"(.*\.experts\.\d+)";

bool is_of_an_expert(const std::string& module) { return without_numbers(module).find(".experts.#") != module.npos; }

// For a name in which # stands for a number.
std::string as_expression(const std::string& name) {
  std::string expression;
  for (const char each : name) {
    if (std::string_view(R"(\.^$*+?()[]{}|)").find(each) != std::string_view::npos) expression += '\\';
    expression += each == '#' ? std::string(R"(\d+)") : std::string(1, each);
  }
  return expression;
}

// The saved and loaded names of the quantized modules, and of their parents. Those that are searched by their endings
// are held backwards.
class QuantizedNames {
 public:
  void add(const std::string& name) {
    modules_.insert(backwards("." + name));
    without_first_.insert(name.substr(name.find('.') + 1));
    forms_.insert(backwards("." + without_numbers(name)));
    for (size_t dot = name.find('.'); dot < kLongestParent; dot = name.find('.', dot + 1))
      parents_.insert(backwards("." + name.substr(0, dot)));
  }

  [[nodiscard]] bool has(const std::string& name) const { return modules_.contains(backwards("." + name)); }
  [[nodiscard]] bool has_one_below(const std::string& name) const { return without_first_.contains(name); }
  [[nodiscard]] bool has_form(const std::string& end) const { return has_ending(forms_, "." + end); }
  // Whatever components are put before their names or taken from them.
  [[nodiscard]] bool may_match(const std::string& entry) const {
    return has_ending(modules_, entry) || has_ending(parents_, "." + entry);
  }

 private:
  static constexpr size_t kLongestParent = 1000;

  static std::string backwards(const std::string& text) { return {text.rbegin(), text.rend()}; }
  static bool has_ending(const std::set<std::string>& names, const std::string& end) {
    const auto found = names.lower_bound(backwards(end));
    return found != names.end() && found->starts_with(backwards(end));
  }

  std::set<std::string> modules_;
  std::set<std::string> without_first_;
  std::set<std::string> forms_;
  std::set<std::string> parents_;
};

// Nothing if every end of the name is a quantized module's too.
std::optional<std::string> shortest_end(const std::string& name, const QuantizedNames& quantized) {
  for (size_t dot = name.size(); dot != std::string::npos && dot > 0;) {
    dot = name.rfind('.', dot - 1);
    if (std::string end = name.substr(dot + 1); !quantized.may_match(end)) return end;
  }
  return std::nullopt;
}

}  // namespace

std::vector<std::string> modules_to_skip(const files::Checkpoint& input, const Architecture& architecture,
                                         const std::vector<Task>& tasks) {
  QuantizedNames quantized;
  std::vector<std::string> kept;
  bool has_quantized_expert = false;
  for (const Task& task : tasks) {
    const std::string module = module_of(task.entry->name);
    if (task.entry->shape.size() != 2 || module.empty()) continue;
    if (task.kept_because.empty()) {
      quantized.add(module);
      for (const std::string& name : architecture.loaded_names(module)) quantized.add(name);
      has_quantized_expert = has_quantized_expert || is_of_an_expert(module);
    } else {
      kept.push_back(module);
    }
  }

  std::set<std::string> entries;
  for (const char* head : kAbsentHeads) {
    if (!quantized.may_match(head)) entries.insert(head);
  }
  for (const std::string& form : architecture.floats()) {
    if (!quantized.has_form(form)) entries.insert(formatted(R"((.*\.)?{}$)", as_expression(form)));
  }
  for (const std::string& module : kept) {
    if (is_of_an_expert(module) && !has_quantized_expert) {
      entries.insert(kEveryExpert);
      continue;
    }
    std::vector<std::string> names = architecture.loaded_names(module);
    const bool is_certain = names.size() == 1;
    names.push_back(module);
    for (const std::string& name : names) {
      const bool is_plain = name.find_first_of(R"(\^$*+?()[]{}|)") == std::string::npos;
      if (const auto end = shortest_end(name, quantized); end && is_plain) {
        entries.insert({name, *end});
      } else if (!quantized.has(name)) {
        // The loading class may put its base model's name first.
        entries.insert(formatted(R"({}{}$)", quantized.has_one_below(name) ? "" : R"((\w+\.)?)", as_expression(name)));
      } else if (is_certain && name != module) {
        input.file.refuse("transformers loads \"{}\" as \"{}\", which is quantized; include or exclude both", module,
                          name);
      }
    }
  }
  return {entries.begin(), entries.end()};
}

}  // namespace kernlet::cli
