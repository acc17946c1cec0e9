// The operations of the sparse family. The operands after the offsets and the indices are matrices of bytes, with a
// row for each line of a dense operand, or for each batch of values or scales. jobs.hpp unpacks them.
#pragma once

#include "core/base/operation.hpp"

namespace kernlet::op {

struct OnSparse {
  static constexpr TensorSlot kOffsets{0, "the offsets"};
  static constexpr TensorSlot kIndices{1, "the indices"};
  static constexpr TensorSlot kValues{2, "the values"};
  static constexpr int kMostOperands = 10;

  // What an operand's bytes hold.
  struct Elements {
    int32_t dtype = KL_F32;
    bool by_columns = false;
  };

  // Each piece has its own.
  struct Options {
    double scale = 1;
    kl_extent batches = {};
    kl_extent rows = {};  // These three are the sparse matrix's.
    kl_extent columns = {};
    kl_extent entries = {};
    kl_extent length = {};  // N of SpMM, K of SDDMM, or the length of attention's queries.
    int32_t layout = 0;
    int32_t vector_length = 1;
    Elements elements[kMostOperands] = {};  // By the slot's index.
  };
};

// c = the sparse matrix times b.
struct Spmm : OnSparse {
  static constexpr const char* kName = "spmm";
  static constexpr TensorSlot kAScales{3, "a.scales"};
  static constexpr TensorSlot kB{4, "b"};
  static constexpr TensorSlot kBScales{5, "options.b_scales"};
  static constexpr TensorSlot kC{6, "c", Access::kWrite};
};

// The values = a times b transposed. Entries whose columns are outside the piece are left alone.
struct Sddmm : OnSparse {
  static constexpr const char* kName = "sddmm";
  static constexpr TensorSlot kValues = OnSparse::kValues.with(Access::kWrite);
  static constexpr TensorSlot kAScales{3, "options.a_scales"};
  static constexpr TensorSlot kB{4, "b"};
  static constexpr TensorSlot kBScales{5, "options.b_scales"};
  static constexpr TensorSlot kA{6, "a"};
};

// y = the softmax of each row of the values.
struct SparseSoftmax : OnSparse {
  static constexpr const char* kName = "sparse_softmax";
  static constexpr TensorSlot kXScales{3, "x.scales"};
  static constexpr TensorSlot kMask{4, "options.mask"};
  static constexpr TensorSlot kColumnFactors{5, "options.column_factors"};
  static constexpr TensorSlot kY{6, "y_values", Access::kWrite};
  static constexpr TensorSlot kYScales{7, "y_scales", Access::kWrite};
};

// Attention in one step. The values are the mask. If a backend lacks or refuses it, the core runs the three above.
struct SparseAttention : OnSparse {
  static constexpr const char* kName = "sparse_attention";
  static constexpr TensorSlot kQ{3, "q"};
  static constexpr TensorSlot kK{4, "k"};
  static constexpr TensorSlot kV{5, "v"};
  static constexpr TensorSlot kY{6, "y", Access::kWrite};
  // For the rows of int8. Those of v are for a code of 127.
  static constexpr TensorSlot kQScales{7, "the scales of q"};
  static constexpr TensorSlot kKScales{8, "the scales of k"};
  static constexpr TensorSlot kVScales{9, "the scales of v"};
};

using SparseOperations = OperationList<Spmm, Sddmm, SparseSoftmax, SparseAttention>;

}  // namespace kernlet::op
