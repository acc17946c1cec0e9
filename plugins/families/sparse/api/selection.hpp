// Which values of a source a sparse matrix keeps, a band at a time.
#pragma once

#include <array>
#include <functional>

#include "plugins/families/sparse/api/source.hpp"

namespace kernlet {

struct Vector {
  int64_t column;
  std::array<double, sparse::kLongestVector> values;
};
using Vectors = std::vector<Vector>;

class Selection {
 public:
  Selection(const kl_sparse_source& source, const kl_sparse& target);

  [[nodiscard]] const RowSource& source() const { return source_; }

  // Gives each band in turn, with its columns rising. A band of 2:4 is a row, with two values for each four columns.
  void for_each_band(const std::function<void(int64_t band, const Vectors&)>& visit) const;

 private:
  void read_band(int64_t band, Vectors& vectors) const;
  [[nodiscard]] double weight_of(int64_t band, const Vector& vector) const;
  void find_threshold(double sparsity);
  void keep_two_of_four(int64_t row, Vectors& vectors) const;

  RowSource source_;
  int vector_length_;
  bool is_two_of_four_;
  bool prunes_;
  // Vectors heavier than this are kept, and the first `ties_` of those that weigh as much.
  double threshold_ = -1;
  int64_t ties_ = 0;
};

}  // namespace kernlet
