// SpMM and SDDMM, on every kernel that takes each case.
#include <cmath>

#include "core/formats/sparse/pattern.hpp"
#include "plugins/families/sparse/check/operands.hpp"

namespace kernlet::check {
namespace {

constexpr int32_t kTwoOfFour = 0;  // In place of a vector length.

struct Types {
  int32_t a;
  int32_t b;
};

constexpr Types kTypes[] = {{KL_I8, KL_I8},   {KL_U8, KL_I8},     {KL_I8, KL_U8},   {KL_U8, KL_U8},   {KL_I4, KL_I4},
                            {KL_U4, KL_U4},   {KL_I4, KL_U4},     {KL_I8, KL_I4},   {KL_U8, KL_I4},   {KL_U4, KL_I8},
                            {KL_I16, KL_I4},  {KL_U16, KL_U4},    {KL_I16, KL_I8},  {KL_U16, KL_I8},  {KL_I16, KL_U8},
                            {KL_I8, KL_I16},  {KL_I4, KL_U16},    {KL_I16, KL_I16}, {KL_U16, KL_U16}, {KL_U16, KL_I16},
                            {KL_F16, KL_F16}, {KL_BF16, KL_BF16}, {KL_F32, KL_F32}, {KL_F64, KL_F64}};

// A pruned layer's types, which only SpMM takes.
constexpr Types kMixedTypes[] = {{KL_I4, KL_F16}, {KL_I4, KL_BF16}, {KL_I8, KL_F16}, {KL_I8, KL_BF16}, {KL_U8, KL_BF16},
                                 {KL_U4, KL_F16}, {KL_I4, KL_F32},  {KL_I8, KL_F32}, {KL_BF16, KL_F32}};

enum Trait : uint16_t {
  kScaled = 1,
  kDisordered = 2,  // Columns are out of order, and some come twice.
  kExtreme = 4,     // Every integer has the largest magnitude.
  kNotFinite = 8,   // b has an infinity and a NaN.
  kWideIndices = 16,
  kSharedA = 32,  // One matrix serves the batch.
  kSharedB = 64,
  kLarge = 128,        // It is left out of quick runs.
  kIndivisible = 256,  // No piece of it fits a small limit.
  kWideSums = 512,
  kSkewed = 1024,  // One row is full, and the rows after it are empty.
};

struct SparseCase {
  int64_t rows;
  int64_t columns;
  int64_t length;
  int32_t vector_length;
  double density;
  uint32_t traits = 0;
  Place place = {};
  Storage b = {};
  Storage other = {};  // SpMM's c, or SDDMM's a.
  Shape batch = {};

  [[nodiscard]] bool has(Trait trait) const { return (traits & trait) != 0; }
};

const std::vector<SparseCase>& cases_for_all_types() {
  static const std::vector<SparseCase> cases = {
      {72, 200, 192, 8, 0.3, 0, {.exact = true}},
      {37, 131, 67, 4, 0.3, kScaled | kWideIndices, {.misaligned = true, .exact = true}},
      {21, 50, 256, 4, 0.3, kScaled, {.exact = true}},
      {21, 96, 64, 2, 0.5, kScaled | kSharedA, {}, {.gap = 16}, {.gap = 4}, {3}},
      {11,
       70,
       33,
       1,
       0.3,
       kWideSums | kSharedB,
       {.exact = true},
       {.by_columns = true},
       {.by_columns = true, .gap = 1},
       {2, 2}},
      {48, 128, 32, 8, 0.2, kDisordered, {}, {.by_columns = true}, {.by_columns = true}},
      {35, 64, 1, 8, 0.9, kExtreme | kNotFinite, {.exact = true}},
      {40, 288, 160, kTwoOfFour, 0.5, kNotFinite, {.exact = true}},
      {21, 70, 9, kTwoOfFour, 0.5, kScaled | kSharedA, {.misaligned = true, .exact = true}, {}, {}, {2}},
      {144, 512, 16, kTwoOfFour, 0.5, kExtreme, {.exact = true}, {.by_columns = true}, {.by_columns = true}},
  };
  return cases;
}

const std::vector<SparseCase>& cases_of_size() {
  static const std::vector<SparseCase> cases = {
      {0, 32, 16, 8, 0.5},
      {16, 0, 64, 8, 0.5},
      {16, 32, 0, 4, 0.5},
      {19, 32, 64, 8, 0},
      {16, 0, 16, kTwoOfFour, 0.5},
      {9, 32, 16, 8, 0.5, 0, {}, {}, {}, {0}},
      {600, 700, 528, 8, 0.04, kLarge},
      {300, 1400, 272, kTwoOfFour, 0.5, kLarge | kIndivisible | kScaled},
      {300, 600, 528, kTwoOfFour, 0.5, kLarge},
      {20, 4100, 16, kTwoOfFour, 0.5, kLarge | kIndivisible},
      {20, 9000, 16, 8, 0.2, kLarge | kIndivisible},
      {20, 9000, 16, 8, 0.2, kLarge | kIndivisible | kDisordered},
      {10, 70001, 16, 8, 1, kLarge | kIndivisible | kExtreme | kWideSums},
      {24, 70001, 32, 4, 0.002, kLarge | kIndivisible},
      {3, 5, 1048561, 2, 0.6, kLarge | kIndivisible | kWideSums},
  };
  return cases;
}

// CSR by a vector, with rows of none to many entries.
const std::vector<SparseCase>& cases_of_one_column() {
  static const std::vector<SparseCase> cases = {
      {300, 150, 1, 1, 0.15, kNotFinite | kDisordered, {.exact = true}},
      {9, 1300, 1, 1, 0.5, kScaled | kWideIndices | kSharedB, {.misaligned = true, .exact = true}, {}, {}, {2}},
      {40, 70, 1, 1, 0.5, 0, {}, {}, {.gap = 1}},
      {19, 32, 1, 1, 0},
  };
  return cases;
}

// CSR whose rows cross the groups, tiles and runs of the kernels that share out entries.
const std::vector<SparseCase>& cases_of_csr() {
  static const std::vector<SparseCase> cases = {
      {90, 70, 32, 1, 0.2, kNotFinite, {.exact = true}},
      {45, 300, 136, 1, 0.3, kScaled | kWideIndices | kDisordered, {.exact = true}, {}, {}, {2}},
      {50, 40, 41, 1, 0.3, 0, {.misaligned = true, .exact = true}},
      {37, 45, 19, 1, 0.3, kSharedA, {.exact = true}, {.by_columns = true}, {.by_columns = true}, {2}},
      {5000, 7000, 8, 1, 0.0003, kSkewed | kIndivisible, {.exact = true}},
      {5000, 7000, 1, 1, 0.0003, kSkewed | kIndivisible | kWideIndices, {.exact = true}},
      {3000, 6, 3, 1, 0.2},
      {12, 5000, 16, 1, 0.3, kLarge | kIndivisible},
      {20, 0, 8, 1, 0.5},
  };
  return cases;
}

// A layer's operands: b and c are stored by columns, and K is more than one block's or one slab's.
const std::vector<SparseCase>& cases_of_layers() {
  constexpr Storage kByColumns{.by_columns = true};
  static const std::vector<SparseCase> cases = {
      {40, 384, 1, kTwoOfFour, 0.5, kScaled, {.exact = true}, kByColumns, kByColumns},
      {300, 256, 19, kTwoOfFour, 0.5, kScaled | kNotFinite, {.exact = true}, kByColumns, kByColumns},
      {19, 4480, 5, kTwoOfFour, 0.5, kScaled | kIndivisible, {.exact = true}, kByColumns, kByColumns},
      {128, 128, 256, kTwoOfFour, 0.5, kScaled, {.exact = true}, kByColumns, kByColumns},
      {270, 2100, 72, 8, 0.1, kScaled | kIndivisible, {.exact = true}, kByColumns, kByColumns},
      {2400, 2048, 16, kTwoOfFour, 0.5, kScaled | kLarge | kIndivisible, {}, kByColumns, kByColumns},
  };
  return cases;
}

int32_t output_type(const SparseCase& each, const Types& types, size_t turn) {
  if (types.a == KL_F64) return KL_F64;
  if (each.has(kScaled) || !sparse::is_integer(types.b)) return kFloatTypes[turn % 3];
  return each.has(kWideSums) || sparse::bits_in(types.a) + sparse::bits_in(types.b) > 20 ? KL_I64 : KL_I32;
}

double largest_magnitude(int32_t dtype) {
  return sparse::is_signed(dtype) ? -std::ldexp(1, sparse::bits_in(dtype) - 1)
                                  : std::ldexp(1, sparse::bits_in(dtype)) - 1;
}

Numbers random_operand(Random& random, const SparseCase& each, int32_t dtype, const Shape& shape) {
  if (each.has(kExtreme) && sparse::is_integer(dtype)) return Numbers(element_count(shape), largest_magnitude(dtype));
  return numbers_of(random_array(random, dtype, shape));
}

Entries entries_for(Random& random, const SparseCase& each) {
  if (each.has(kSkewed)) {
    return random_entries(random, each.rows, each.columns, each.vector_length, [&](int64_t band) {
      return band == each.rows / 3 ? 1 : band > each.rows / 3 && band < each.rows * 5 / 6 ? 0 : each.density;
    });
  }
  Entries entries = uneven_entries(random, each.rows, each.columns, std::max(each.vector_length, 1), each.density);
  for (int64_t entry = 0; each.has(kDisordered) && entry < entries.count() / 2; entry += 3)
    entries.indices[entry] = random.below(each.columns);
  return entries;
}

class PlacedSparseProduct {
 public:
  PlacedSparseProduct(const Session& session, Place place, const SparseCase& each, Types types, int32_t output_dtype,
                      bool is_sampled)
      : session_(session),
        random_(each.rows + each.length),
        entries_(entries_for(random_, each)),
        is_sampled_(is_sampled) {
    const Shape a_batch = each.has(kSharedA) ? Shape{} : each.batch;
    const Shape each_values = {entries_.count(), entries_.vector_length};
    const Shape a_shape = batched(a_batch, is_sampled ? Shape{each.rows, each.length} : each_values);
    const Shape b_shape = batched(each.has(kSharedB) ? Shape{} : each.batch, {each.columns, each.length});
    numbers_ = {element_count(each.batch), each.length, random_operand(random_, each, types.a, a_shape),
                random_operand(random_, each, types.b, b_shape)};
    if (each.has(kNotFinite) && !sparse::is_integer(types.b)) {
      numbers_.b[3 * each.length] = INFINITY;
      numbers_.b.back() = NAN;
    }
    if (each.vector_length == kTwoOfFour) {
      place_two_of_four(place, each, types.a);
    } else {
      a_ = keep(is_sampled ? place : aligned(place), types.a, a_shape, numbers_.a, is_sampled ? each.other : Storage{});
    }
    b_ = keep(place, types.b, b_shape, numbers_.b, each.b);
    if (each.has(kScaled)) {
      const Shape of_columns = batched(each.batch, {is_sampled ? each.columns : each.length});
      const auto size_for = [](int32_t dtype) {
        return sparse::is_integer(dtype) ? 1 / std::abs(largest_magnitude(dtype)) : 1;
      };
      numbers_.scale = -0.75;
      if (row_scales_.dtype == 0) {
        numbers_.row_scales = random_scales(random_, each.rows, size_for(types.a));
        row_scales_ = keep(place, KL_F32, {each.rows}, numbers_.row_scales);
      }
      if (sparse::is_integer(types.b) || !each.other.by_columns) {  // A layer's floats have none.
        numbers_.column_scales = random_scales(random_, element_count(of_columns), size_for(types.b));
        column_scales_ = keep(place, KL_F32, of_columns, numbers_.column_scales);
      }
    }
    output_ =
        std::make_unique<GuardedNumbers>(session, is_sampled ? aligned(place) : place, output_dtype,
                                         batched(each.batch, is_sampled ? each_values : Shape{each.rows, each.length}),
                                         is_sampled ? Storage{} : each.other);
  }

  [[nodiscard]] const Entries& entries() const { return entries_; }
  [[nodiscard]] ExactSums exact() const {
    return is_sampled_ ? exact_sddmm(entries_, numbers_) : exact_spmm(entries_, numbers_);
  }
  [[nodiscard]] const GuardedNumbers& output() const { return *output_; }

  [[nodiscard]] kl_status queue(const GuardedEntries& entries, const kl_call& call) const {
    if (is_sampled_) {
      const kl_sparse c = entries.with(output_->tensor());
      const kl_sddmm_options options{sizeof(options), 0, numbers_.scale, row_scales_, column_scales_};
      return check::queue<kl_sddmm, kl_sddmm_plan>(session_, call, &a_, &b_, &c, &options);
    }
    kl_sparse a = entries.with(a_, row_scales_);
    if (places_) a = {sizeof(a), 0, KL_SPARSE_2_OF_4, 1, a.rows, a.columns, {}, *places_->tensor(), a_, row_scales_};
    const kl_spmm_options options{sizeof(options), 0, numbers_.scale, column_scales_};
    return check::queue<kl_spmm, kl_spmm_plan>(session_, call, &a, &b_, &output_->tensor(), &options);
  }

  // So that it names one column twice.
  void spoil_place(int64_t word) const {
    HostArray words = places_->read();
    words.bytes[4 * word] = std::byte{0x45};
    places_->write(words);
  }

 private:
  kl_tensor keep(Place place, int32_t dtype, const Shape& shape, const Numbers& numbers, Storage storage = {}) {
    return inputs_.emplace_back(std::make_unique<GuardedNumbers>(session_, place, dtype, shape, numbers, storage))
        ->tensor();
  }

  void place_two_of_four(Place place, const SparseCase& each, int32_t dtype) {
    const Shape shape = {each.rows, each.columns};
    const HostArray dense = array_of(dtype, shape, random_operand(random_, each, dtype, shape));
    const HostSparse pruned = convert_on_host(source_of(dense.tensor(), KL_CONVERT_PRUNE), {KL_SPARSE_2_OF_4});
    kl_sparse packed = pruned.view();
    // The blocks' scales have so few bits that bf16 holds their products with the values.
    const Shape of_scales = {each.rows, sparse::two_of_four::scales_for(each.columns)};
    Numbers scales(element_count(of_scales));
    for (double& scale : scales) scale = static_cast<double>(1 + random_.below(15)) / 64;
    const HostArray block_scales = array_of(KL_F32, of_scales, scales);
    if (dtype == KL_I4 && each.has(kScaled)) {
      packed.scales = block_scales.tensor();
      row_scales_ = keep(place, KL_F32, of_scales, scales);
    }
    const HostSparse csr = convert_on_host(source_of(&packed), {.dtype = KL_F64});
    entries_ = entries_of(csr.view());
    numbers_.a = numbers_of(csr.part(2));
    a_ = keep(aligned(place), dtype, extents_of(packed.values), numbers_of(pruned.part(2)));
    places_ = std::make_unique<GuardedArray>(session_, aligned(place), pruned.part(1));
  }

  const Session& session_;
  Random random_;
  Entries entries_;
  bool is_sampled_;
  ProductNumbers numbers_;
  std::vector<std::unique_ptr<GuardedNumbers>> inputs_;
  std::unique_ptr<GuardedArray> places_;
  std::unique_ptr<GuardedNumbers> output_;
  kl_tensor a_{};
  kl_tensor b_{};
  kl_tensor row_scales_{};
  kl_tensor column_scales_{};
};

const char* operation_of(bool is_sampled) { return is_sampled ? "sddmm" : "spmm"; }

std::string name_of(const SparseCase& each, const Types& types, int32_t output_dtype, bool is_sampled) {
  return formatted("{} of {} by {} to {}, {}x{} in {} with a length of {}", operation_of(is_sampled),
                   dtype_name(types.a), dtype_name(types.b), dtype_name(output_dtype), each.rows, each.columns,
                   each.vector_length == kTwoOfFour ? "2:4" : formatted("vectors of {}", each.vector_length),
                   each.length);
}

void run_case(Suite& suite, const Session& session, const SparseCase& each, const Types& types, int32_t output_dtype,
              bool is_sampled) {
  const bool packs = sparse::bits_in(types.a) == 8 || types.a == KL_F16 || types.a == KL_BF16 ||
                     (types.a == KL_I4 && !sparse::is_integer(types.b));
  if (each.vector_length == kTwoOfFour && (is_sampled || !packs)) return;
  if ((each.has(kLarge) && suite.pass().small_only) || (each.has(kIndivisible) && suite.pass().all_on_host)) return;
  const Place place = suite.place(each.place);
  const PlacedSparseProduct product(session, place, each, types, output_dtype, is_sampled);
  const GuardedEntries entries(session, place, product.entries(), each.has(kWideIndices) ? KL_I64 : KL_I32);
  const ExactSums exact = product.exact();
  suite.run_on_each(session.kernels(operation_of(is_sampled)), name_of(each, types, output_dtype, is_sampled),
                    [&](const std::string& kernel) {
                      kl::check(product.queue(entries, session.call(kernel)));
                      session.synchronize();
                      exact.expect_close(product.output().take(), types.b, output_dtype);
                    });
}

kl_call forcing(kl_call call, const std::string& kernel) {
  call.kernel = kernel.empty() ? nullptr : kernel.c_str();
  return call;
}

// `check` gets a function that queues the product on one kernel.
using Queue = std::function<kl_status(const GuardedEntries&, const kl_call&)>;
void run_faulty_case(Suite& suite, const Session& session, const char* fault, const SparseCase& each,
                     const Types& types, bool is_sampled,
                     const std::function<void(const PlacedSparseProduct&, const Queue&)>& check) {
  const int32_t output_dtype = sparse::is_integer(types.b) ? KL_I32 : KL_F32;
  const PlacedSparseProduct product(session, suite.place(each.place), each, types, output_dtype, is_sampled);
  suite.run_on_each(session.kernels(operation_of(is_sampled)),
                    name_of(each, types, output_dtype, is_sampled) + ", with " + fault, [&](const std::string& kernel) {
                      check(product, [&](const GuardedEntries& entries, const kl_call& call) {
                        return product.queue(entries, forcing(call, kernel));
                      });
                    });
}

void faulty_cases(Suite& suite, const Session& session, bool is_sampled) {
  const Place place = suite.place({.exact = true});
  const auto spoil_entries = [&](const SparseCase& each, const Types& types, int32_t index_dtype) {
    run_faulty_case(suite, session, "faulty entries", each, types, is_sampled,
                    [&](const auto& product, const Queue& queue) {
                      expect_faults_reported(session, product.entries(), index_dtype, product.output(), is_sampled,
                                             [&](const Entries& faulty, const kl_call& call) {
                                               const GuardedEntries entries(session, place, faulty, index_dtype);
                                               const kl_status status = queue(entries, call);
                                               session.synchronize();
                                               return status;
                                             });
                    });
  };
  for (const Types types : {Types{KL_I8, KL_I8}, Types{KL_F16, KL_F16}}) {
    const int32_t index_dtype = types.a == KL_I8 ? KL_I32 : KL_I64;
    spoil_entries({45, 100, 32, 8, 0.3, 0, place}, types, index_dtype);
    spoil_entries({45, 100, 1, 1, 0.3, 0, place}, {KL_F32, KL_F32}, index_dtype);
    spoil_entries({45, 800, 8, 1, 0.3, 0, place}, {KL_F16, KL_F16}, index_dtype);
  }
  for (const Types types : {Types{KL_I8, KL_I8}, Types{KL_F16, KL_F16}, Types{KL_I4, KL_BF16}, Types{KL_I8, KL_F16}}) {
    if (is_sampled) break;
    run_faulty_case(suite, session, "a faulty place", {40, 256, 16, kTwoOfFour, 0.5, 0, place}, types, false,
                    [&](const auto& product, const Queue& queue) {
                      constexpr int64_t kWord = 229;
                      product.spoil_place(kWord);
                      const GuardedEntries unused(session, place, product.entries());
                      product.output().zero();
                      expect_report(session, KL_CAUSE_BAD_INDEX, kWord,
                                    [&](const kl_call& call) { return queue(unused, call); });
                      const Numbers values = product.output().take();
                      for (const int64_t row : {17, 25}) expect_poisoned(values, row * 16, (row + 1) * 16);
                    });
  }
  run_faulty_case(suite, session, "sums too large", {8, 32, 32, 8, 1, kExtreme, place}, {KL_I16, KL_I16}, is_sampled,
                  [&](const auto& product, const Queue& queue) {
                    const GuardedEntries entries(session, place, product.entries());
                    expect_report(session, KL_CAUSE_OVERFLOW, 0,
                                  [&](const kl_call& call) { return queue(entries, call); });
                    expect_poisoned(product.output().take(), 0, 1);
                  });
}

}  // namespace

void sparse_product_cases(Suite& suite, const Session& session) {
  size_t turn = 0;
  for (const bool is_sampled : {false, true}) {
    for (const Types& types : kTypes) {
      for (const SparseCase& each : cases_for_all_types())
        run_case(suite, session, each, types, output_type(each, types, turn++), is_sampled);
      ++turn;
    }
    for (const Types types : {Types{KL_U8, KL_U8}, Types{KL_F16, KL_F16}}) {
      for (const SparseCase& each : cases_of_size())
        run_case(suite, session, each, types, output_type(each, types, 0), is_sampled);
    }
    for (const Types types : {Types{KL_F32, KL_F32}, Types{KL_F64, KL_F64}}) {
      for (const SparseCase& each : cases_of_one_column()) run_case(suite, session, each, types, types.a, is_sampled);
    }
    for (const int32_t dtype : {KL_F32, KL_F64, KL_F16, KL_BF16}) {
      for (const SparseCase& each : cases_of_csr())
        run_case(suite, session, each, {dtype, dtype}, each.has(kScaled) && dtype != KL_F64 ? KL_F32 : dtype,
                 is_sampled);
    }
    faulty_cases(suite, session, is_sampled);
  }
  for (const Types& types : kMixedTypes) {
    for (const SparseCase& each : cases_for_all_types())
      run_case(suite, session, each, types, output_type(each, types, turn++), false);
  }
  for (const Types types : {Types{KL_I4, KL_BF16}, Types{KL_I4, KL_F16}, Types{KL_I8, KL_BF16}, Types{KL_I8, KL_F16},
                            Types{KL_BF16, KL_BF16}, Types{KL_I8, KL_I8}}) {
    for (const SparseCase& each : cases_of_layers())
      run_case(suite, session, each, types, sparse::is_integer(types.b) ? KL_F16 : types.b, false);
  }
}

}  // namespace kernlet::check
