// Sparse matrices in host memory, and their conversions.
#pragma once

#include "core/client/host_array.hpp"

namespace kernlet {

inline constexpr std::array kSparseTensors = {&kl_sparse::offsets, &kl_sparse::indices, &kl_sparse::values,
                                              &kl_sparse::scales};

// A sparse matrix on the host that owns its tensors.
struct HostSparse {
  kl_sparse description;
  std::array<Bytes, kSparseTensors.size()> parts;

  explicit HostSparse(const kl_sparse& layout) : description(layout) {
    for (size_t i = 0; i < parts.size(); ++i) {
      const kl_tensor& tensor = layout.*kSparseTensors[i];
      parts[i].resize(packed_bytes(tensor.dtype, shape_of(tensor)));
    }
  }

  // A copy of one of kSparseTensors.
  [[nodiscard]] HostArray part(size_t i) const {
    const kl_tensor& tensor = description.*kSparseTensors[i];
    HostArray array(tensor.dtype, extents_of(tensor));
    array.bytes = parts[i];
    return array;
  }

  [[nodiscard]] kl_sparse view() const {
    kl_sparse a = description;
    for (size_t i = 0; i < parts.size(); ++i) (a.*kSparseTensors[i]).data = const_cast<std::byte*>(parts[i].data());
    return a;
  }
};

// The choices of a kl_sparse. Zero means the default.
struct SparseEncoding {
  int32_t layout = KL_SPARSE_VECTORS;
  int32_t vector_length = 0;
  int32_t dtype = 0;
  int32_t bits = 0;
};

inline kl_sparse_source source_of(const kl_tensor& dense, uint32_t flags = 0, double sparsity = 0) {
  return {sizeof(kl_sparse_source), flags, dense, {}, nullptr, sparsity, 0};
}

inline kl_sparse_source source_of(const kl_sparse* sparse, uint32_t flags = 0) {
  return {sizeof(kl_sparse_source), flags, {}, {}, sparse, 0, 0};
}

inline HostSparse convert_on_host(kl_sparse_source source, const SparseEncoding& encoding) {
  source.bits = encoding.bits;
  auto a = sized<kl_sparse>();
  a.layout = encoding.layout;
  a.vector_length = encoding.vector_length;
  a.values.dtype = encoding.dtype;
  kl::check(kl_sparse_init(&source, &a));
  HostSparse result(a);
  a = result.view();
  kl::check(kl_sparse_convert(&source, &a));
  return result;
}

inline HostArray expand_on_host(const kl_sparse& a, int32_t dtype) {
  HostArray result(dtype, {a.rows, a.columns});
  const kl_tensor dense = result.tensor();
  kl::check(kl_sparse_expand(&a, &dense));
  return result;
}

}  // namespace kernlet
