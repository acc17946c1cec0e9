// Conversions, the layouts that docs/reference/sparse-layouts.md promises, and what the sparse calls refuse.
#include <cmath>

#include "core/check/sparse_data.hpp"
#include "tests/support/support.hpp"

namespace kernlet::test {
namespace {

using check::array_of;
using check::Entries;
using check::Numbers;
using check::numbers_of;

// Of the offsets, indices, values and scales.
std::vector<Numbers> parts_of(const HostSparse& matrix) {
  std::vector<Numbers> parts(kSparseTensors.size());
  for (size_t i = 0; i < parts.size(); ++i) parts[i] = matrix.parts[i].empty() ? Numbers{} : numbers_of(matrix.part(i));
  return parts;
}

Numbers dense_of(const HostSparse& matrix) { return numbers_of(expand_on_host(matrix.view(), KL_F64)); }

HostArray three_by_four() { return array_of(KL_F32, {3, 4}, {1, 0, 0, -2, 0, 0, 3, 4, 0, 5, 0, 0}); }

}  // namespace

TEST_CASE("vectors have the documented layout, and go back to CSR and to dense") {
  const HostArray dense = three_by_four();
  const HostSparse vectors = convert_on_host(source_of(dense.tensor()), {.vector_length = 2, .dtype = KL_I4});
  CHECK(parts_of(vectors) == std::vector<Numbers>{{0, 3, 4}, {0, 2, 3, 1}, {1, 0, 0, 3, -2, 4, 5, 0}, {}});
  CHECK(vectors.parts[2] == Bytes{std::byte{0x01}, std::byte{0x30}, std::byte{0x4E}, std::byte{0x05}});
  CHECK(dense_of(vectors) == numbers_of(dense));
  const kl_sparse stored = vectors.view();
  CHECK(parts_of(convert_on_host(source_of(&stored, KL_CONVERT_DROP_ZEROS), {.dtype = KL_F64})) ==
        std::vector<Numbers>{{0, 2, 4, 5}, {0, 3, 2, 3, 1}, {1, -2, 3, 4, 5}, {}});
}

TEST_CASE("a transposed pattern names the entry that each of its own stands for") {
  const HostArray dense = three_by_four();
  const HostSparse csr = convert_on_host(source_of(dense.tensor()), {.dtype = KL_F32});
  const HostArray offsets(KL_I32, {5});
  const HostArray indices(KL_I32, {5});
  const HostArray order(KL_I64, {5});
  const kl_sparse a = csr.view();
  kl_sparse transposed = a;
  std::swap(transposed.rows, transposed.columns);
  transposed.offsets = offsets.tensor();
  transposed.indices = indices.tensor();
  const kl_tensor entries = order.tensor();
  REQUIRE(kl_sparse_transpose(&a, &transposed, &entries) == KL_OK);
  CHECK(numbers_of(offsets) == Numbers{0, 1, 2, 3, 5});
  CHECK(numbers_of(indices) == Numbers{0, 2, 1, 0, 1});
  CHECK(numbers_of(order) == Numbers{0, 4, 2, 1, 3});
  transposed.rows = 3;
  CHECK(kl_sparse_transpose(&a, &transposed, &entries) == KL_INVALID);
}

TEST_CASE("a mask or pruning chooses the entries") {
  const HostArray dense = three_by_four();
  const HostArray mask = array_of(KL_U8, {3, 4}, {0, 1, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0});
  kl_sparse_source masked = source_of(dense.tensor());
  masked.mask = mask.tensor();
  CHECK(parts_of(convert_on_host(masked, {.vector_length = 2})) ==
        std::vector<Numbers>{{0, 2, 2}, {1, 3}, {0, 0, 0, 4}, {}});
  CHECK(dense_of(convert_on_host(source_of(dense.tensor(), KL_CONVERT_PRUNE, 0.75), {.vector_length = 2})) ==
        Numbers{0, 0, 0, -2, 0, 0, 0, 4, 0, 5, 0, 0});
  const HostArray ties = array_of(KL_F16, {10, 10}, Numbers(100, 1));
  CHECK(convert_on_host(source_of(ties.tensor(), KL_CONVERT_PRUNE, 0.7), {}).description.indices.shape[0] == 30);
  CHECK(convert_on_host(source_of(ties.tensor(), KL_CONVERT_PRUNE, 1), {}).description.indices.shape[0] == 0);
}

TEST_CASE("unsorted columns are sorted, duplicates are summed, and a pattern has ones") {
  const Entries entries{2, 70000, 1, {0, 4, 4}, {69999, 2, 69999, 0}};
  const HostArray values = array_of(KL_I16, {4}, {1, 2, 30, 4});
  const kl_sparse csr = entries.with(values.tensor());
  const kl_sparse pattern = entries.with({});
  CHECK(parts_of(convert_on_host(source_of(&csr), {})) ==
        std::vector<Numbers>{{0, 3, 3}, {0, 2, 69999}, {4, 2, 31}, {}});
  CHECK(parts_of(convert_on_host(source_of(&pattern), {}))[2] == Numbers{1, 1, 2});
}

TEST_CASE("2:4 keeps the two largest of each four, in the documented layout") {
  check::Random random(1);
  const HostArray dense = random.normals(KL_F16, {27, 200});
  const HostSparse packed = convert_on_host(source_of(dense.tensor(), KL_CONVERT_PRUNE), {KL_SPARSE_2_OF_4});
  REQUIRE(extents_of(packed.description.values) == Shape{27, 128});
  REQUIRE(extents_of(packed.description.indices) == Shape{2, 128});
  const std::vector<Numbers> parts = parts_of(packed);
  Numbers by_layout(dense.count());
  for (int row = 0; row < 27; ++row) {
    for (int slot = 0; slot < 100; ++slot) {
      const auto word = static_cast<uint32_t>(parts[1][row / 16 * 128 + slot / 32 * 32 + row % 8 * 4 + slot / 8 % 4]);
      by_layout[row * 200 + slot / 2 * 4 + (word >> (row / 8 % 2 * 16 + slot % 8 * 2) & 3)] =
          parts[2][row * 128 + slot];
    }
  }
  Numbers pruned = numbers_of(dense);
  for (size_t first = 0; first < pruned.size(); first += 4) {
    std::array<size_t, 4> order = {first, first + 1, first + 2, first + 3};
    std::ranges::stable_sort(order, std::greater{}, [&](size_t i) { return std::abs(pruned[i]); });
    pruned[order[2]] = pruned[order[3]] = 0;
  }
  CHECK(by_layout == pruned);
  CHECK(dense_of(packed) == pruned);
  CHECK_THROWS_WITH(convert_on_host(source_of(dense.tensor()), {KL_SPARSE_2_OF_4}), has("prune it to make it 2:4"));
}

TEST_CASE("quantized rows are within half a step, at every width and vector length") {
  check::Random random(2);
  const HostArray dense = random.normals(KL_F32, {13, 40});
  for (const int32_t bits : {2, 4, 8, 12, 16}) {
    const HostSparse matrix =
        convert_on_host(source_of(dense.tensor()), {.vector_length = 1 << bits % 7 % 4, .bits = bits});
    const std::vector<Numbers> parts = parts_of(matrix);
    CHECK(std::ranges::max(parts[2]) == (1 << (bits - 1)) - 1);
    const Numbers back = dense_of(matrix);
    for (int64_t i = 0; i < dense.count(); ++i) REQUIRE(std::abs(back[i] - dense.at(i)) <= parts[3][i / 40] / 2);
  }
}

TEST_CASE("a conversion refuses what it cannot store") {
  const HostArray dense = array_of(KL_F32, {1, 2}, {1.5, 1e6});
  const HostArray nan = array_of(KL_F32, {1, 2}, {1, NAN});
  CHECK_THROWS_WITH(convert_on_host(source_of(dense.tensor()), {.dtype = KL_I8}),
                    has("row 0 and column 0 is 1.5, which i8 cannot hold"));
  CHECK_THROWS_WITH(convert_on_host(source_of(dense.tensor()), {.dtype = KL_F16}),
                    has("column 1 is 1000000, which f16 cannot hold"));
  CHECK_THROWS_WITH(convert_on_host(source_of(nan.tensor()), {.bits = 8}), has("cannot be quantized"));
  CHECK_THROWS_WITH(convert_on_host(source_of(dense.tensor()), {.vector_length = 3}), has("expected 1, 2, 4 or 8"));
  CHECK_THROWS_WITH(convert_on_host(source_of(dense.tensor(), KL_CONVERT_PRUNE, 1.5), {}), has("sparsity"));
  for (const auto& [entries, cause] :
       {std::pair{Entries{1, 4, 1, {0, 1}, {4}}, "element 0 of the indices is out of range"},
        std::pair{Entries{2, 4, 1, {0, 2, 1}, {0}}, "offset"}}) {
    const kl_sparse faulty = entries.with({});
    CHECK_THROWS_WITH(convert_on_host(source_of(&faulty), {}), has(cause));
  }
}

TEST_CASE("the sparse calls name the argument that is wrong") {
  const kl::Context context = cpu_context();
  const Entries entries{3, 4, 2, {0, 1, 2}, {0, 3}};
  const HostArray memory(KL_F64, {4, 64});
  const auto tensor = [&](int slot, int32_t dtype, const Shape& shape) {
    return host_tensor(&memory.bytes[slot * size_t{512}], dtype, shape);
  };
  const kl_sparse a = entries.with(tensor(0, KL_I8, {2, 2}));
  const auto spmm = [&](const kl_sparse& left, const kl_tensor& b, const kl_tensor& c, double scale = 0) {
    const kl_spmm_options options{sizeof(options), 0, scale, {}};
    return outcome(kl_spmm(context.get(), &left, &b, &c, &options, nullptr));
  };
  const kl_tensor b = tensor(1, KL_I8, {4, 5});
  const kl_tensor c = tensor(2, KL_I32, {3, 5});
  CHECK(spmm(a, b, c) == "ok");
  CHECK_THAT(spmm(a, tensor(1, KL_I8, {3, 5}), c), has("b has matrices of 3 x 5; expected 4 x 5"));
  CHECK_THAT(spmm(a, tensor(1, KL_F16, {4, 5}), c), has("c.dtype is i32"));
  CHECK_THAT(spmm(a, tensor(1, KL_F64, {4, 5}), c), has("b.dtype is f64"));
  CHECK_THAT(spmm(a, tensor(1, KL_I8, {2, 4, 5}), c), has("b has a batch of [2]"));
  CHECK_THAT(spmm(a, b, c, 2), has("with scales it must be f32"));
  CHECK_THAT(spmm(a, b, tensor(2, KL_F32, {3, 5}), NAN), has("options.scale"));
  CHECK_THAT(spmm(a, b, tensor(1, KL_I32, {3, 5})), has("overlap"));
  CHECK_THAT(spmm(entries.with({}), b, c), has("a.values.dtype is 0"));
  CHECK_THAT(spmm(entries.with(tensor(0, KL_I8, {3, 2})), b, c), has("a.values has shape [3, 2]"));
  CHECK_THAT(spmm(Entries{3, 4, 2, {0, 2}, {0, 3}}.with(a.values), b, c), has("a.offsets has shape [2]; expected [3]"));
  CHECK_THAT(spmm(Entries{3, 4, 2, {0, 1, 2}, {0, 4}}.with(a.values), b, c),
             has("element 1 of the indices is out of range"));

  const kl_sparse scores = entries.with(tensor(0, KL_F32, {2, 2}));
  const kl_tensor codes = tensor(1, KL_U8, {2, 2});
  CHECK_THAT(outcome(kl_sparse_softmax(context.get(), &scores, &codes, nullptr, nullptr, nullptr)),
             has("needs y_scales"));
  CHECK_THAT(outcome(kl_sddmm(context.get(), &b, &b, &scores, nullptr, nullptr)),
             has("a has matrices of 4 x 5; expected 3 x 5"));
  const kl_sparse mask = entries.with({});
  const kl_tensor q = tensor(0, KL_F16, {3, 8});
  const kl_tensor k = tensor(1, KL_F16, {4, 8});
  const kl_tensor y = tensor(2, KL_F16, {3, 8});
  const kl_sparse_attention_options four_bits{sizeof(four_bits), 0, 0, 4, 0};
  CHECK(outcome(kl_sparse_attention(context.get(), &q, &k, &k, &mask, &y, nullptr, nullptr)) == "ok");
  CHECK_THAT(outcome(kl_sparse_attention(context.get(), &q, &k, &q, &mask, &y, nullptr, nullptr)),
             has("v has matrices of 3 x 8"));
  CHECK_THAT(outcome(kl_sparse_attention(context.get(), &q, &k, &k, &mask, &y, &four_bits, nullptr)),
             has("options.bits is 4"));
}

}  // namespace kernlet::test
