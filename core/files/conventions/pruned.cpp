// kernlet's keys for a pruned weight. They hold a kl_sparse as it is, with its values as a vector.
#include "core/client/sparse.hpp"
#include "core/files/conventions/conventions.hpp"
#include "core/files/conventions/state.hpp"
#include "core/formats/sparse/pattern.hpp"

namespace kernlet::files {
namespace {

constexpr std::string_view kSparseSuffix = ".sparse_state.kernlet";
constexpr int kSparseVersion = 1;
constexpr const char* kTensorSuffixes[] = {".offsets", ".indices", "", ".scales"};  // As kSparseTensors.
constexpr const char* kSparseFields[] = {"version", "shape", "vector_length", "nibbles"};

}  // namespace

std::optional<Entry> find_pruned(Search& search, const std::string& key, const StoredTensor& tensor) {
  if (!key.ends_with(kSparseSuffix)) return std::nullopt;
  const State state(key, tensor);
  state.require_known(kSparseFields, kSparseVersion);
  Entry entry{key.substr(0, key.size() - kSparseSuffix.size()), state.shape(), {}};
  state.require(entry.shape.size() == 2, "shape");
  const int32_t vector_length = state.integer("vector_length", 0);
  state.require(vector_length <= sparse::kLongestVector && (vector_length & (vector_length - 1)) == 0, "vector_length");
  const std::string nibbles = string_in(state.json(), "nibbles");
  state.require(state["nibbles"].is_null() || nibbles == "int4" || nibbles == "uint4", "nibbles");
  const int32_t stored = dtype_of(search.claim(entry, entry.name).type);
  entry.sparse = {vector_length, nibbles.empty() ? stored : nibbles == "int4" ? KL_I4 : KL_U4};
  if (vector_length > 0) search.claim(entry, entry.name + ".offsets");
  search.claim(entry, entry.name + ".indices");
  if (search.file.find(entry.name + ".scales") != nullptr) search.claim(entry, entry.name + ".scales");
  search.claim(entry, key);
  return entry;
}

kl_sparse Checkpoint::sparse_layout_of(const Entry& entry) const {
  namespace two_of_four = sparse::two_of_four;
  const auto [vector_length, dtype] = entry.sparse.value_or(SparseForm{});
  auto a = sized<kl_sparse>();
  a.layout = vector_length > 0 ? KL_SPARSE_VECTORS : KL_SPARSE_2_OF_4;
  a.vector_length = std::max(vector_length, 1);
  a.rows = entry.shape[0];
  a.columns = entry.shape[1];
  const auto part = [&](const char* suffix) -> const StoredTensor& { return file.tensors.at(entry.name + suffix); };
  const auto index_type = [&](const char* suffix) { return part(suffix).type == "I64" ? KL_I64 : KL_I32; };
  const int64_t slots = two_of_four::slots_for(a.columns);
  if (vector_length > 0) {
    const int64_t count = element_count(part(".indices").shape);
    a.offsets = host_tensor(nullptr, index_type(".offsets"), {divide_up<int64_t>(a.rows, vector_length) + 1});
    a.indices = host_tensor(nullptr, index_type(".indices"), {count});
    a.values = host_tensor(nullptr, dtype, {count, vector_length});
    if (vector_length == 1 && sparse::bits_in(dtype) >= 8) a.values = host_tensor(nullptr, dtype, {count});
  } else {
    a.indices = host_tensor(nullptr, KL_U32, {divide_up<int64_t>(a.rows, two_of_four::kBlockRows), slots});
    a.values = host_tensor(nullptr, dtype, {a.rows, slots});
  }
  if (file.find(entry.name + ".scales") != nullptr) {
    const bool has_blocks = vector_length == 0 && dtype == KL_I4;
    a.scales =
        host_tensor(nullptr, KL_F32, has_blocks ? Shape{a.rows, two_of_four::scales_for(a.columns)} : Shape{a.rows});
  }
  if (dtype == 0) stored(entry).file.refuse("tensor \"{}\" is {}; expected numbers", entry.name, stored(entry).type);

  // The values' and the positions' bits may be labelled as signed, which PyTorch handles better.
  for (size_t i = 0; i < kSparseTensors.size(); ++i) {
    const kl_tensor& tensor = a.*kSparseTensors[i];
    if (tensor.dtype == 0) continue;
    const StoredTensor& own = part(kTensorSuffixes[i]);
    const int32_t label = tensor.dtype == KL_U32 ? KL_I32 : sparse::bits_in(tensor.dtype) == 4 ? KL_I8 : tensor.dtype;
    if (dtype_of(own.type) != label || !checked_size(shape_of(tensor), 8) ||
        std::ssize(own.bytes) != packed_bytes(tensor.dtype, shape_of(tensor))) {
      own.file.refuse("tensor \"{}{}\" is {} {}, which does not fit a sparse matrix of shape {} as {}", entry.name,
                      kTensorSuffixes[i], own.type, shape_text(own.shape), shape_text(entry.shape), type_name(entry));
    }
  }
  return a;
}

LoadedSparse Checkpoint::load_sparse(const Entry& entry) const {
  LoadedSparse loaded{sparse_layout_of(entry), {}};
  for (size_t i = 0; i < kSparseTensors.size(); ++i) {
    kl_tensor& tensor = loaded.view.*kSparseTensors[i];
    if (tensor.dtype == 0) continue;
    const int64_t alignment = std::max<int64_t>(element_bytes(tensor.dtype), 1);
    tensor.data = const_cast<std::byte*>(
        aligned(file.tensors.at(entry.name + kTensorSuffixes[i]), alignment, loaded.copies[i]).data());
  }
  return loaded;
}

void Checkpoint::refuse_sparse() const {
  for (const auto& [name, entry] : entries) {
    if (entry.sparse)
      file.refuse("tensor \"{}\" is pruned, as {}; kernlet.torch.densify_model makes it plain", name, type_name(entry));
  }
}

}  // namespace kernlet::files
