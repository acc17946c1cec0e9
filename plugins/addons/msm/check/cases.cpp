#include "plugins/addons/msm/check/cases.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <string>

#include "plugins/addons/msm/check/reference.hpp"
#include "plugins/addons/msm/jobs.hpp"

namespace kernlet::msm {
namespace {

using Factor = Reference::Factor;
using RunCase = void (*)(void* suite, const kl_case* one);

kl_tensor bytes_as(const Bytes& bytes, std::initializer_list<i64> shape) {
  kl_tensor tensor{const_cast<u8*>(bytes.data()), KL_CPU, 0, KL_U8, static_cast<int16_t>(shape.size()), 0, {}, {}};
  std::ranges::copy(shape, tensor.shape);
  return tensor;
}

void append(Bytes& all, const Bytes& more) { all.insert(all.end(), more.begin(), more.end()); }

Factor widened(const Scalar& scalar) {
  Factor factor{};
  std::ranges::copy(scalar.limbs, factor.limbs);
  return factor;
}

enum class Draw : u8 { kRandom, kEqual, kZero, kFew, kExtreme };

struct SumShape {
  const char* name;
  i64 rows = 1;
  i64 terms;
  Draw scalars = Draw::kRandom;
  int most_multiple = Reference::kMostMultiple;
  bool shares_points = true;
  bool is_stray = false;
  bool cancels = false;  // Each second term is the opposite of the one before.
  int window_bits = 0;
  int copies = 1;
  int32_t scalar_encoding = KL_MSM_LITTLE_ENDIAN;
  int32_t encoding = KL_MSM_MONTGOMERY;
  int padding = 0;  // After each point.
};

class GroupCases {
 public:
  GroupCases(RunCase run, void* suite, const kl_msm_options& options, const std::string& name)
      : run_(run),
        suite_(suite),
        options_(options),
        name_(name),
        coordinate_(static_cast<int>(kl_msm_coordinate_bytes(&options))),
        reference_(with_group(
            options, []<class G>() -> std::unique_ptr<Reference> { return std::make_unique<ReferenceOf<G>>(); })) {}

  void sum(const SumShape& shape) {
    kl_msm_options options = options_;
    options.scalars = shape.scalar_encoding;
    options.points = shape.copies > 1 ? KL_MSM_PREPARED : shape.encoding;
    options.output = shape.encoding;
    options.window_bits = shape.window_bits;
    const Form form = usual_form(shape.encoding);
    const i64 point_rows = shape.shares_points ? 1 : shape.rows;
    std::vector<int> factors(point_rows * shape.terms);
    for (size_t i = 0; i < factors.size(); ++i) {
      const int drawn = static_cast<int>(random_() % (2 * shape.most_multiple + 1)) - shape.most_multiple;
      factors[i] = shape.cancels && i % 2 != 0 ? -factors[i - 1] : drawn;
    }
    Bytes points;
    for (int copy = 0; copy < shape.copies; ++copy) {
      for (const int factor : factors) {
        append(points, copy_of(shape.is_stray, factor, copy, shape.copies, form));
        points.resize(points.size() + shape.padding, 0xEE);
      }
    }

    const Bytes scalars = draw_scalars(shape.scalars, shape.rows * shape.terms, shape.cancels);
    Bytes sums;
    for (i64 row = 0; row < shape.rows; ++row) {
      Factor sides[2] = {};
      for (i64 term = 0; term < shape.terms; ++term) {
        const int factor = factors[row % point_rows * shape.terms + term];
        const Scalar scalar = reference_->value_of(&scalars[(row * shape.terms + term) * Scalar::kBytes],
                                                   static_cast<ScalarEncoding>(shape.scalar_encoding));
        Factor& side = sides[factor < 0 ? 1 : 0];
        for (int i = 0; i < std::abs(factor); ++i) side = side + widened(scalar);
      }
      append(sums, reference_->multiple(shape.is_stray, sides[0], sides[1], form));
    }
    kl_tensor table = bytes_as(points, {shape.copies, point_rows, shape.terms, form.bytes});
    const i64 stride = form.bytes + shape.padding;
    table.strided = 1;
    std::ranges::copy(std::array<i64, 4>{point_rows * shape.terms * stride, shape.terms * stride, stride, 1},
                      table.strides);
    run("sum", shape.name, {bytes_as(scalars, {shape.rows, shape.terms, Scalar::kBytes}), table},
        {shape.rows, form.bytes}, sums, options);
  }

  void convert(Form from, Form to, int copies = 1) {
    constexpr int kFactors[] = {1, 0, -1, 2, -3};
    Bytes points;
    Bytes expected;
    for (const int factor : kFactors) append(points, reference_->small_multiple(false, factor, from));
    for (int copy = 0; copy < copies; ++copy) {
      for (const int factor : kFactors) append(expected, copy_of(false, factor, copy, copies, to));
    }
    kl_msm_options options = options_;
    options.points = static_cast<int32_t>(from.encoding);
    options.output = static_cast<int32_t>(to.encoding);
    const auto text = [](Form form) {
      return std::to_string(static_cast<int>(form.encoding)) + " in " + std::to_string(form.bytes);
    };
    run("convert", "encoding " + text(from) + " to " + text(to), {bytes_as(points, {std::ssize(kFactors), from.bytes})},
        {copies, 1, std::ssize(kFactors), to.bytes}, expected, options);
  }

  void conversions() {
    const int one = coordinate_;
    using enum PointEncoding;
    convert({kMontgomery, 2 * one}, {kPrepared, 2 * one}, 3);
    convert({kPlain, 2 * one}, {kMontgomery, 3 * one});
    convert({kFlagged, 2 * one + 1}, {kGnark, one});
    convert({kGnark, one}, {kArkworks, 2 * one});
    convert({kGnark, 2 * one}, {kArkworks, one});
    convert({kArkworks, one}, usual_form(KL_MSM_EIP));
    convert(usual_form(KL_MSM_EIP), {kPlain, 3 * one});
  }

  // Two of the points are bad, and the first must be named.
  void fault(int32_t encoding, Fault cause, const std::function<void(Bytes&)>& spoil) {
    constexpr i64 kTerms = 4;
    constexpr i64 kFirstBad = 5;
    const Form form = usual_form(encoding);
    Bytes points;
    for (i64 i = 0; i < 2 * kTerms; ++i) {
      const bool is_bad = i == kFirstBad || i == kFirstBad + 2;
      Bytes own = reference_->small_multiple(is_bad && cause == Fault::kNotInSubgroup, 1, form);
      if (is_bad && spoil) spoil(own);
      append(points, own);
    }
    const Bytes scalars(2 * kTerms * Scalar::kBytes, 1);
    kl_msm_options options = options_;
    options.points = options.output = encoding;
    run("sum", "fault " + std::to_string(static_cast<int>(cause)),
        {bytes_as(scalars, {2, kTerms, Scalar::kBytes}), bytes_as(points, {2, kTerms, form.bytes})}, {2, form.bytes},
        Bytes(size_t{2} * form.bytes), options, {KL_BAD_DATA, static_cast<int32_t>(cause), kFirstBad + 1});
  }

  void generate() {
    constexpr i64 kCount = 5;
    const Bytes scalars = draw_scalars(Draw::kExtreme, kCount, false);
    const Form form = usual_form(KL_MSM_MONTGOMERY);
    Bytes expected;
    for (i64 i = 0; i < kCount; ++i)
      append(expected,
             reference_->multiple(false, widened(load_little_endian<256>(&scalars[i * Scalar::kBytes])), {}, form));
    run("generate", "extreme scalars", {bytes_as(scalars, {kCount, Scalar::kBytes})}, {kCount, form.bytes}, expected,
        options_);
  }

 private:
  [[nodiscard]] Form usual_form(int32_t encoding) const {
    int bytes = 2 * coordinate_;
    if (encoding == KL_MSM_FLAGGED) bytes += 8;
    if (encoding == KL_MSM_GNARK || encoding == KL_MSM_ARKWORKS) bytes = coordinate_;
    if (encoding == KL_MSM_EIP && options_.curve != KL_MSM_BN254) bytes = bytes / 48 * 64;
    return {static_cast<PointEncoding>(encoding), bytes};
  }

  Bytes copy_of(bool is_stray, int factor, int copy, int copies, Form form) {
    if (copy == 0) return reference_->small_multiple(is_stray, factor, form);
    const int shift = copy * bits_of_each_copy(copies);
    Bytes& known = copies_[{is_stray, factor, shift}];
    if (!known.empty()) return known;
    Factor size{static_cast<Limb>(std::abs(factor))};
    for (int i = 0; i < shift; ++i) size = size << 1;
    return known = reference_->multiple(is_stray, factor > 0 ? size : Factor{}, factor < 0 ? size : Factor{}, form);
  }

  Bytes draw_scalars(Draw draw, i64 count, bool in_pairs) {
    const Scalar order = reference_->order();
    Scalar below_order = order;
    subtract_from(below_order, {1});
    constexpr Limb kOnes = ~Limb{0};
    const Scalar extremes[] = {{kOnes, kOnes, kOnes, kOnes}, {}, order, below_order, {1}, {0, 0, 0, kOnes / 2 + 1}};
    Bytes bytes(count * Scalar::kBytes);
    Scalar scalar{};
    for (i64 i = 0; i < count; ++i) {
      const bool repeats =
          (draw == Draw::kEqual && i > 0) || (in_pairs && i % 2 != 0) || (draw == Draw::kFew && i % 97 != 0);
      if (!repeats && draw != Draw::kZero) std::ranges::generate(scalar.limbs, std::ref(random_));
      if (draw == Draw::kExtreme) scalar = extremes[i % std::ssize(extremes)];
      store_little_endian(&bytes[i * Scalar::kBytes], scalar);
    }
    return bytes;
  }

  // The output is the last operand.
  void run(const char* operation, const std::string& name, std::vector<kl_tensor> operands,
           std::initializer_list<i64> shape, const Bytes& expected, const kl_msm_options& options,
           const kl_report& fault = {}) const {
    const Bytes output(expected.size(), 0xA5);
    operands.push_back(bytes_as(output, shape));
    const std::vector<double> values(expected.begin(), expected.end());
    std::vector<const double*> all(operands.size());
    all.back() = values.data();
    const std::string title = name_ + ", " + name;
    const kl_case one{title.c_str(), operation, operands.data(), &options, all.data(), 0, fault};
    run_(suite_, &one);
  }

  RunCase run_;
  void* suite_;
  kl_msm_options options_;
  std::string name_;
  int coordinate_;
  std::unique_ptr<Reference> reference_;
  std::map<std::tuple<bool, int, int>, Bytes> copies_;
  std::mt19937_64 random_{1};  // NOLINT(bugprone-random-generator-seed)
};

constexpr SumShape kSums[] = {
    {.name = "no terms", .rows = 2, .terms = 0},
    {.name = "one term", .terms = 1, .most_multiple = 2},
    {.name = "unreduced scalars", .terms = 150},
    {.name = "extreme scalars", .terms = 13, .scalars = Draw::kExtreme, .encoding = KL_MSM_PLAIN},
    {.name = "zero scalars", .terms = 9, .scalars = Draw::kZero, .encoding = KL_MSM_FLAGGED},
    {.name = "equal scalars and few points", .terms = 300, .scalars = Draw::kEqual, .most_multiple = 1},
    {.name = "a sum that is infinity", .terms = 20, .cancels = true, .encoding = KL_MSM_GNARK},
    {.name = "points outside the subgroup", .terms = 12, .is_stray = true, .padding = 16},
    {.name = "a batch that shares its points",
     .rows = 3,
     .terms = 11,
     .scalar_encoding = KL_MSM_MONTGOMERY_SCALARS,
     .encoding = KL_MSM_FLAGGED},
    {.name = "a batch with its own points",
     .rows = 3,
     .terms = 7,
     .shares_points = false,
     .scalar_encoding = KL_MSM_BIG_ENDIAN,
     .padding = 3},
    {.name = "prepared points", .rows = 2, .terms = 30, .most_multiple = 2, .shares_points = false, .copies = 5},
    {.name = "prepared points that are not aligned", .terms = 9, .most_multiple = 2, .copies = 5, .padding = 1},
    {.name = "windows of one bit", .terms = 5, .window_bits = 1},
};

// A sort in two passes and in several tiles, and a bucket that spans several blocks of threads.
constexpr SumShape kLargeSums[] = {
    {.name = "wide windows", .terms = 500, .scalars = Draw::kFew, .most_multiple = 2, .window_bits = 14, .copies = 19},
    {.name = "many equal scalars", .terms = 5000, .scalars = Draw::kEqual, .window_bits = 9, .copies = 1},
};

}  // namespace

void run_cases(RunCase run, void* suite) {
  for (const auto& [curve, name] : {std::pair<int32_t, std::string>{KL_MSM_BN254, "BN254"},
                                    {KL_MSM_BLS12_381, "BLS12-381"},
                                    {KL_MSM_BLS12_377, "BLS12-377"}}) {
    for (const bool is_g2 : {false, true}) {
      kl_msm_options options{};
      options.size = sizeof(options);
      options.flags = is_g2 ? KL_MSM_G2 : 0;
      options.curve = curve;
      GroupCases cases(run, suite, options, name + (is_g2 ? " G2" : " G1"));
      for (const SumShape& shape : kSums) cases.sum(shape);
      if (!is_g2) {
        for (const SumShape& shape : kLargeSums) cases.sum(shape);
      }
      cases.conversions();
      cases.generate();
      cases.fault(KL_MSM_FLAGGED, Fault::kBadFlags, [](Bytes& point) { point.end()[-8] = 2; });
      cases.fault(KL_MSM_PLAIN, Fault::kNotReduced, [](Bytes& point) { point.back() = 0xFF; });
      cases.fault(KL_MSM_MONTGOMERY, Fault::kNotOnCurve, [](Bytes& point) { point.front() ^= 1; });
      if (is_g2 || curve != KL_MSM_BN254) cases.fault(KL_MSM_GNARK, Fault::kNotInSubgroup, nullptr);
    }
  }
}

}  // namespace kernlet::msm
