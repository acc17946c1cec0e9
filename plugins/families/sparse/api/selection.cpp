#include "plugins/families/sparse/api/selection.hpp"

#include <cmath>

#include "core/base/error.hpp"

namespace kernlet {

Selection::Selection(const kl_sparse_source& source, const kl_sparse& target)
    : source_(source),
      vector_length_(target.vector_length),
      is_two_of_four_(target.layout == KL_SPARSE_2_OF_4),
      prunes_((source.flags & KL_CONVERT_PRUNE) != 0) {
  if (prunes_ && !is_two_of_four_) {
    if (std::isnan(source.sparsity) || source.sparsity < 0 || source.sparsity > 1)
      fail(KL_INVALID, "source.sparsity is {}; expected 0 to 1", source.sparsity);
    find_threshold(source.sparsity);
  } else if (source.sparsity != 0) {
    fail(KL_INVALID, "source.sparsity is {}; it is for vectors, with KL_CONVERT_PRUNE", source.sparsity);
  }
}

void Selection::read_band(int64_t band, Vectors& vectors) const {
  vectors.clear();
  Cells cells;
  Vectors merged;
  for (int inside = 0; inside < vector_length_ && band * vector_length_ + inside < source_.rows; ++inside) {
    source_.read(band * vector_length_ + inside, cells);
    merged.clear();
    auto next = vectors.begin();
    for (const Cell& cell : cells) {
      while (next != vectors.end() && next->column <= cell.column) merged.push_back(*next++);
      if (merged.empty() || merged.back().column != cell.column) merged.push_back({cell.column, {}});
      merged.back().values[inside] = cell.value;
    }
    while (next != vectors.end()) merged.push_back(*next++);
    vectors.swap(merged);
  }
}

// The Euclidean norm.
double Selection::weight_of(int64_t band, const Vector& vector) const {
  double largest = 0;
  for (int inside = 0; inside < vector_length_; ++inside) {
    if (std::isnan(vector.values[inside])) {
      fail(KL_BAD_DATA, "the value at row {} and column {} is NaN, which has no size to prune by",
           band * vector_length_ + inside, vector.column);
    }
    largest = std::max(largest, std::abs(vector.values[inside]));
  }
  if (largest == 0 || std::isinf(largest)) return largest;
  double sum = 0;
  for (const double value : vector.values) sum += (value / largest) * (value / largest);
  return largest * std::sqrt(sum);
}

void Selection::find_threshold(double sparsity) {
  std::vector<double> weights;
  for_each_band([&](int64_t band, const Vectors& vectors) {
    for (const Vector& vector : vectors) weights.push_back(weight_of(band, vector));
  });
  const auto bands = static_cast<double>(divide_up<int64_t>(source_.rows, vector_length_));
  const double wanted = std::round((1 - sparsity) * bands * static_cast<double>(source_.columns));
  if (wanted >= static_cast<double>(weights.size())) return;
  const auto kept = static_cast<int64_t>(wanted);
  std::nth_element(weights.begin(), weights.begin() + kept, weights.end(), std::greater());
  threshold_ = weights[kept];
  ties_ = std::count(weights.begin(), weights.begin() + kept, threshold_);
}

void Selection::keep_two_of_four(int64_t row, Vectors& vectors) const {
  Vectors kept(sparse::two_of_four::slots_for(source_.columns));
  auto next = vectors.begin();
  for (int64_t slot = 0; slot < std::ssize(kept); slot += 2) {
    std::array<Vector, 4> four{};
    for (int place = 0; place < 4; ++place) {
      const int64_t column = 2 * slot + place;
      four[place] = next != vectors.end() && next->column == column ? *next++ : Vector{column, {}};
    }
    const auto weight = [&](const Vector& each) {
      return prunes_ ? weight_of(row, each) : each.values[0] != 0 ? 1 : 0;
    };
    const std::array weights = {weight(four[0]), weight(four[1]), weight(four[2]), weight(four[3])};
    int64_t filled = slot;
    for (int place = 0; place < 4; ++place) {
      int ahead = 0;
      for (int other = 0; other < 4; ++other)
        ahead += weights[other] > weights[place] || (weights[other] == weights[place] && other < place) ? 1 : 0;
      if (ahead < 2) {
        kept[filled++] = four[place];
      } else if (!prunes_ && weights[place] != 0) {
        fail(KL_BAD_DATA, "row {} has more than two values in columns {} to {}; prune it to make it 2:4", row, 2 * slot,
             2 * slot + 3);
      }
    }
  }
  vectors.swap(kept);
}

void Selection::for_each_band(const std::function<void(int64_t band, const Vectors&)>& visit) const {
  Vectors vectors;
  int64_t ties = ties_;
  for (int64_t band = 0; band * vector_length_ < source_.rows; ++band) {
    read_band(band, vectors);
    if (is_two_of_four_) keep_two_of_four(band, vectors);
    if (threshold_ >= 0) {
      size_t kept = 0;
      for (const Vector& vector : vectors) {
        const double weight = weight_of(band, vector);
        if (weight > threshold_ || (weight == threshold_ && ties-- > 0)) vectors[kept++] = vector;
      }
      vectors.resize(kept);
    }
    visit(band, vectors);
  }
}

}  // namespace kernlet
