#include "core/cli/selection.hpp"

#include "core/files/conventions/conventions.hpp"

namespace kernlet::cli {
namespace {

constexpr const char* kExcluded = "excluded";

bool is_unexpectedly_kept(const Task& task) {
  return !task.kept_because.empty() && task.entry->shape.size() >= 2 && task.kept_because != kExcluded &&
         !is_usually_kept(task.kept_because);
}

bool matches_any(const std::vector<std::string>& patterns, const std::string& name) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) { return matches(pattern, name); });
}

}  // namespace

void Selection::check_patterns() const {
  for (const auto* patterns : {&options_.include, &options_.exclude}) {
    for (const std::string& pattern : *patterns) {
      if (std::ranges::none_of(input_.entries, [&](const auto& entry) { return matches(pattern, entry.first); })) {
        input_.file.refuse("no tensor matches \"{}\"; a pattern must match the whole name, as '*embed*' does", pattern);
      }
    }
  }
}

bool Selection::is_included(const files::Entry& entry) const { return matches_any(options_.include, entry.name); }

void Selection::refuse_as_all_are_kept(const std::vector<Task>& tasks) const {
  const Task& largest = *std::ranges::max_element(tasks, {}, [&](const Task& task) {
    return std::pair(is_unexpectedly_kept(task), input_.stored_bytes(*task.entry));
  });
  const bool may_be_included = largest.kept_because == layers_.reason_not_a_layer(*largest.entry);
  input_.file.refuse("it has nothing to quantize; its tensor \"{}\" is kept ({}){}", largest.entry->name,
                     largest.kept_because, may_be_included ? ". --include takes a tensor all the same" : "");
}

std::vector<std::string> Selection::large_shares_kept(const std::vector<Task>& tasks) const {
  std::map<std::string, std::vector<const files::Entry*>> by_reason;
  uint64_t total = 0;
  uint64_t kept = 0;
  for (const Task& task : tasks) {
    total += input_.stored_bytes(*task.entry);
    if (!is_unexpectedly_kept(task)) continue;
    kept += input_.stored_bytes(*task.entry);
    by_reason[task.kept_because].push_back(task.entry);
  }
  if (kept <= total / 10) return {};
  std::vector<std::string> lines = {
      formatted("warning: {}% of the model, {}, was left unquantized:", 100 * kept / total, size_text(kept))};
  for (const auto& [reason, entries] : by_reason) {
    lines.push_back(formatted("  \"{}\"{}: {}", entries[0]->name,
                              entries.size() > 1 ? formatted(" and {} more", entries.size() - 1) : "", reason));
  }
  return lines;
}

std::string Selection::reason_to_keep(const files::Entry& entry) const {
  if (matches_any(options_.exclude, entry.name)) return kExcluded;
  if (files::float_dtype(input_.stored(entry).type) == 0)
    return formatted("{} is not f32, f16 or bf16", input_.type_name(entry));
  if (entry.shape.size() > KL_MAX_RANK) return formatted("it has more than {} axes", +KL_MAX_RANK);
  if (element_count(entry.shape) == 0) return "empty";
  if (files::is_named_as_scales(entry.name)) return "named as scales or zero points";
  std::string reason = layers_.reason_not_a_layer(entry);
  if (reason.empty() || !matches_any(options_.include, entry.name)) return reason;
  if (container_ == Container::kFolder && reason != "the head") {
    tell(formatted("warning: transformers may not load \"{}\" quantized, since it is {}", entry.name, reason));
  }
  return "";
}

}  // namespace kernlet::cli
