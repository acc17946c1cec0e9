#include "core/cli/source.hpp"

#include "core/cli/arrays.hpp"
#include "core/cli/output.hpp"
#include "core/cli/roles.hpp"
#include "core/files/imatrix.hpp"

namespace kernlet::cli {
namespace {

void warn_of(const std::string& path, const std::vector<std::string>& names, const char* what) {
  if (names.empty()) return;
  tell(formatted("warning: {}: {} \"{}\"{}", path, what, names[0],
                 names.size() > 1 ? formatted(" and {} more", names.size() - 1) : ""));
}

}  // namespace

Shape Source::shape() const { return transposes ? transposed(entry.shape) : entry.shape; }

int64_t Source::matrices() const {
  return entry.shape.size() > 2 ? element_count(Shape(entry.shape.begin(), entry.shape.end() - 2)) : 1;
}

kl_quantized Source::layout(const Encoding& encoding) const {
  return describe_quantized(host_tensor(nullptr, dtype(), shape()), encoding);
}

void Source::read(const std::function<void(const kl_tensor&)>& use) const {
  const files::StoredTensor& stored = input.stored(entry);
  std::optional<files::PlainTensor> plain;
  HostArray turned(dtype(), transposes ? shape() : Shape{0});
  if (transposes) transpose_into(stored.bytes, 0, entry.shape, turned);
  try {
    use(transposes ? turned.tensor() : plain.emplace(entry.name, stored).view());
  } catch (const Error& error) {
    if (error.status() != KL_BAD_DATA) throw;
    stored.file.refuse("tensor \"{}\"{}: {}", entry.name, transposes ? ", transposed" : "", error.what());
  }
}

Importance importance_from(const std::string& path, const std::vector<Source>& sources) {
  const files::MappedFile file(path);
  files::Imatrix theirs = files::read_imatrix(file);
  Importance ours;
  std::vector<std::string> missing;
  for (const Source& source : sources) {
    const std::string& name = source.entry.name;
    const auto found = theirs.find(gguf_name_of(name));
    const bool is_outer = role_of(name) == Role::kEmbedding || role_of(name) == Role::kHead;
    if (found == theirs.end()) {
      if (!is_outer) missing.push_back(name);  // llama-imatrix leaves those out.
      continue;
    }
    const int64_t wanted = source.matrices() * source.columns();
    if (std::ssize(found->second) == wanted) {
      ours[name] = found->second;
    } else if (role_of(name) != Role::kEmbedding) {
      file.refuse("it is of another model: it has {} values for \"{}\", which needs {}", found->second.size(), name,
                  wanted);
    }
  }
  if (ours.empty())
    file.refuse("it is of another model: no tensor to quantize is among its own, such as \"{}\"",
                theirs.begin()->first);
  for (const auto& [name, entry] : sources[0].input.entries) theirs.erase(gguf_name_of(name));
  std::vector<std::string> foreign;
  for (const auto& [name, sums] : theirs) {
    if (layer_number_of(name) >= 0) foreign.push_back(name);
  }
  warn_of(path, foreign, "it may be of another model, since this one lacks");
  warn_of(path, missing, "these are quantized without it, since it lacks");
  return ours;
}

std::vector<float> tempered(std::vector<float> importance, int64_t columns) {
  for (auto first = importance.begin(); first != importance.end(); first += columns) {
    const std::span<float> row(first, first + columns);
    std::vector<float> sorted(row.begin(), row.end());
    std::ranges::nth_element(sorted, sorted.begin() + columns / 2);
    const float largest = std::ranges::max(row);
    const float least = sorted[columns / 2] / largest / 10 + 1e-8F;
    for (float& each : row) each = largest > 0 ? std::min(each / largest + least, 1e4F * least) : 1;
  }
  return importance;
}

}  // namespace kernlet::cli
