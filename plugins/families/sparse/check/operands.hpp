// Guarded operands in the forms that the sparse calls take.
#pragma once

#include "core/check/sparse_data.hpp"
#include "plugins/families/sparse/check/cases.hpp"

namespace kernlet::check {

struct Storage {
  bool by_columns = false;
  int64_t gap = 0;  // After each line, in elements, or in bytes where they have 4 bits.
};

// A tensor of any rank and type. It is absent if its type is 0.
class GuardedNumbers {
 public:
  GuardedNumbers(const Session& session, Place place, int32_t dtype, const Shape& shape, Storage storage = {});
  GuardedNumbers(const Session& session, Place place, int32_t dtype, const Shape& shape, const Numbers& numbers,
                 Storage storage = {});

  [[nodiscard]] const kl_tensor& tensor() const { return tensor_; }
  // It is NaN again afterwards, for the next kernel.
  [[nodiscard]] Numbers take() const;
  void zero() const { lines_.write(HostArray(lines_.tensor()->dtype, extents_of(*lines_.tensor()))); }

 private:
  bool by_columns_;
  Shape stored_;  // With the last two exchanged if it is by columns.
  GuardedArray lines_;
  kl_tensor tensor_{};
};

class GuardedEntries {
 public:
  GuardedEntries(const Session& session, Place place, const Entries& entries, int32_t index_dtype = KL_I32);

  [[nodiscard]] kl_sparse with(const kl_tensor& values, const kl_tensor& scales = {}) const;

 private:
  GuardedArray offsets_;
  GuardedArray indices_;
  kl_sparse pattern_;
};

// For the values of a sparse matrix.
inline Place aligned(Place place) { return {place.on_host, false, place.exact}; }

// With the batch's axes first.
inline Shape batched(Shape batch, const Shape& each) {
  batch.insert(batch.end(), each.begin(), each.end());
  return batch;
}

// Some bands are empty, and some are three times as full as the others.
Entries uneven_entries(Random& random, int64_t rows, int64_t columns, int32_t vector_length, double density);

// Positive, of about `size`, and exact in f32.
Numbers random_scales(Random& random, int64_t count, double size = 1);

// The values from `first` to `end` are NaN, or the lowest integer.
void expect_poisoned(const Numbers& values, int64_t first, int64_t end);

// `call` gets entries with one fault at a time. It must report that, and poison what it spoils of the output, which has
// either a row for each of the pattern's or a vector for each entry.
void expect_faults_reported(const Session& session, const Entries& sound, int32_t index_dtype,
                            const GuardedNumbers& output, bool has_entries,
                            const std::function<kl_status(const Entries&, const kl_call&)>& call);

}  // namespace kernlet::check
