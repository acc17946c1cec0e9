// Runs a layer: fused where the backend offers that, and otherwise step by step through temporaries.
#include "core/api/arguments.hpp"
#include "core/base/tensors.hpp"
#include "plugins/families/matmul/api/layer.hpp"

namespace kernlet {
namespace {

using Fused = op::FusedMatmul;

bool may_fuse(const Call& call) { return call.is_on_gpu() && !call.is_staged() && call.forced_operation().empty(); }

kl_tensor columns_of(const kl_tensor& matrix, Range columns) {
  return matrix.dtype != 0 ? slice(matrix, {0, matrix.shape[0]}, columns) : matrix;
}
kl_tensor rows_of(const kl_tensor& matrix, Range rows) { return slice(matrix, rows, {0, matrix.shape[1]}); }
Range times(Range range, int64_t factor) { return {range.begin * factor, range.end * factor}; }

// It is never cut, since it needs no memory.
struct FusedStep {
  Fused::Options options;
  Operands operands;
  Axis choices = {};

  void add(int matrix, const kl_quantized& w, const kl_tensor& bias) {
    operands.emplace_back(Fused::w(matrix), w);
    operands.emplace_back(Fused::bias(matrix), bias);
    options.matrices = matrix + 1;
  }
  [[nodiscard]] Step step() const {
    return {Fused::kName, {choices}, [this](const Piece&) { return operands; }, &options};
  }
};

class LayerRun {
 public:
  LayerRun(Call& call, const Layer& layer)
      : call_(call),
        whole_(layer),
        // A token is a row of x, or of y if it has fewer.
        tokens_(std::min(layer.x.shape[0], layer.y.shape[0])),
        choices_(layer.has_choices() ? layer.indices.shape[0] / tokens_ : 1),
        products_(layer.first.rows + layer.up.rows),
        hidden_(layer.gate ? products_ / 2 : products_) {}

  void run() {
    // Only one temporary can be taken, so the backend is first asked about a hidden layer at no address.
    const bool has_down = whole_.down.exists();
    if (may_fuse(call_) &&
        call_.can_run(fused_first(has_down ? matrix_at(nullptr, tokens_ * choices_, hidden_) : whole_.y).step()) &&
        (!has_down || call_.can_run(fused_down(matrix_at(nullptr, tokens_ * choices_, hidden_)).step()))) {
      run_fused();
      return;
    }
    for_each_batch([&](int64_t rows) { return Places(*this, rows).bytes; },
                   [&](const Layer& batch, int64_t first_choice) { run_steps(batch, first_choice); });
  }

 private:
  // Where the temporaries for so many rows lie. The down products take the place of the sorted x.
  struct Places {
    Places(const LayerRun& run, int64_t rows) {
      const Layer& layer = run.whole_;
      const auto take = [&](int64_t count) { return std::exchange(bytes, bytes + round_up(count, kAlignment)); };
      const int64_t sorted_rows = layer.has_choices() ? rows : 0;
      products = take(rows * run.pitch_of(run.products_));
      hidden = take(layer.down.exists() ? rows * run.pitch_of(run.hidden_) : 0);
      sorted = take(sorted_rows * run.pitch_of(std::max(layer.x.shape[1], layer.down.rows)));
      places = take(4 * sorted_rows);
      counts = take(4 * layer.experts);
    }

    int64_t bytes = 0;
    int64_t products, hidden, sorted, places, counts;
  };

  // The temporaries have x's type, and aligned rows.
  [[nodiscard]] int64_t pitch_of(int64_t columns) const {
    return round_up<int64_t>(columns * element_bytes(whole_.x.dtype), 16);
  }
  [[nodiscard]] kl_tensor matrix_at(void* data, int64_t rows, int64_t columns) const {
    const int32_t dtype = whole_.x.dtype;
    return {data,
            memory_.bytes.device,
            memory_.bytes.device_id,
            dtype,
            2,
            1,
            {rows, columns},
            {pitch_of(columns) / element_bytes(dtype), 1}};
  }
  [[nodiscard]] kl_tensor temporary_at(int64_t offset, int64_t rows, int64_t columns) const {
    return matrix_at(advance(memory_.bytes.data, offset), rows, columns);
  }

  void for_each_batch(const std::function<int64_t(int64_t rows)>& bytes_for,
                      const std::function<void(const Layer&, int64_t first_choice)>& visit) {
    // Each batch reads the weights again, so the batches are large.
    constexpr int64_t kMostBytes = int64_t{512} << 20;
    const int64_t token_bytes = choices_ * (pitch_of(products_) + pitch_of(hidden_) + pitch_of(whole_.x.shape[1]) + 4);
    const int64_t most = std::max<int64_t>(kMostBytes / token_bytes, 1);
    memory_ = call_.temporary({divide_up(tokens_, divide_up(tokens_, most))},
                              [&](const Piece& piece) { return bytes_for(piece[0].length() * choices_); });
    for (int64_t first = 0; first < tokens_; first += memory_.length) {
      const Range tokens{first, std::min(first + memory_.length, tokens_)};
      Layer batch = whole_;
      batch.x = rows_of(whole_.x, times(tokens, whole_.x.shape[0] / tokens_));
      batch.y = rows_of(whole_.y, times(tokens, whole_.y.shape[0] / tokens_));
      batch.indices = slice(whole_.indices, times(tokens, choices_));
      batch.routing = slice(whole_.routing, times(tokens, choices_));
      visit(batch, first * choices_);
    }
  }

  [[nodiscard]] static FusedStep fused_on(const Layer& layer, const kl_tensor& x, const kl_tensor& y,
                                          int64_t first_choice) {
    const int64_t choices = layer.has_choices() ? layer.indices.shape[0] : 1;
    return {{.experts = layer.experts},
            {{Fused::kX, x}, {Fused::kIndices, layer.indices}, {Fused::y(0), y}},
            {.length = choices, .step = choices, .origin = first_choice}};
  }

  [[nodiscard]] FusedStep fused_first(const Layer& layer, const kl_tensor& y, int64_t first_choice) const {
    FusedStep fused = fused_on(layer, layer.x, y, first_choice);
    fused.options.has_gate = layer.gate.has_value();
    fused.options.gate = layer.gate.value_or(Gate{});
    fused.add(0, layer.first.w, layer.first.bias);
    if (layer.up.exists()) {
      fused.add(1, layer.up.w, layer.up.bias);
    } else if (layer.gate && !layer.is_interleaved) {
      fused.add(1, layer.first.w, columns_of(layer.first.bias, {hidden_, products_}));
      fused.options.first_up_row = hidden_;
    }
    return fused;
  }
  [[nodiscard]] FusedStep fused_first(const kl_tensor& y) const { return fused_first(whole_, y, 0); }

  [[nodiscard]] static FusedStep fused_down(const Layer& layer, const kl_tensor& hidden, int64_t first_choice) {
    FusedStep fused = fused_on(layer, hidden, layer.y, first_choice);
    fused.operands.emplace_back(Fused::kRouting, layer.routing);
    fused.options.follows_sibling = true;
    fused.add(0, layer.down.w, layer.down.bias);
    return fused;
  }
  [[nodiscard]] FusedStep fused_down(const kl_tensor& hidden) const { return fused_down(whole_, hidden, 0); }

  void run_fused() {
    if (!whole_.down.exists()) {
      call_.run(fused_first(whole_.y).step());
      return;
    }
    for_each_batch([&](int64_t rows) { return rows * pitch_of(hidden_); },
                   [&](const Layer& batch, int64_t first_choice) {
                     const kl_tensor hidden = temporary_at(0, batch.indices.shape[0], hidden_);
                     call_.run(fused_first(batch, hidden, first_choice).step());
                     call_.run(fused_down(batch, hidden, first_choice).step());
                   });
  }

  void run_steps(const Layer& batch, int64_t first_choice) {
    const int64_t rows = batch.has_choices() ? batch.indices.shape[0] : batch.x.shape[0];
    const Places at(*this, rows);
    const kl_tensor places = memory_.vector(at.places, KL_I32, rows);
    const kl_tensor counts = batch.has_choices() ? memory_.vector(at.counts, KL_I32, batch.experts) : kl_tensor{};
    const auto project = [&](const kl_tensor& x, const Projection& matrix, const kl_tensor& y) {
      multiply(call_, {.x = as_weights(x),
                       .w = matrix.w,
                       .y = y,
                       .bias = matrix.bias,
                       .counts = counts,
                       .options = {.narrows_x = batch.narrows_x,
                                   .allows_fp8_x = batch.x_format != 0,
                                   .counts_may_fall_short = true},
                       .outlier_threshold = 0,
                       .x_format = 0});
    };
    const int64_t all_rows = tokens_ * choices_;
    const int64_t moved = whole_.has_choices() ? all_rows + whole_.x.shape[1] + element_count(whole_.y) : 0;
    call_.expect_work(all_rows * (products_ + whole_.down.rows + (whole_.gate ? 1 : 0)) + moved);

    kl_tensor x = batch.x;
    if (batch.has_choices()) {
      x = temporary_at(at.sorted, rows, batch.x.shape[1]);
      sort_choices(batch.indices, first_choice, places, counts);
      spread_rows(batch.x, places, x);
    }
    kl_tensor result = temporary_at(at.products, rows, products_);
    project(x, batch.first, columns_of(result, {0, batch.first.rows}));
    if (batch.up.exists()) project(x, batch.up, columns_of(result, {hidden_, products_}));
    if (batch.gate) {
      const kl_tensor hidden = batch.down.exists() ? temporary_at(at.hidden, rows, hidden_) : batch.y;
      apply_gate(*batch.gate, result, hidden);
      result = temporary_at(at.sorted, rows, batch.down.rows);
      if (batch.down.exists()) project(hidden, batch.down, result);
    }
    if (batch.has_choices()) combine_rows(result, places, batch.routing, batch.y);
  }

  void sort_choices(const kl_tensor& indices, int64_t first, const kl_tensor& places, const kl_tensor& counts) {
    using Op = op::SortChoices;
    call_.run(
        {Op::kName, {Axis{.length = indices.shape[0], .step = indices.shape[0], .origin = first}}, [&](const Piece&) {
           return Operands{{Op::kIndices, indices}, {Op::kPlaces, places}, {Op::kCounts, counts}};
         }});
  }

  // Any row may go anywhere, so these two cut the sorted rows only between columns.
  void spread_rows(const kl_tensor& x, const kl_tensor& places, const kl_tensor& sorted) {
    using Op = op::SpreadRows;
    call_.run({Op::kName, {Axis{x.shape[1]}}, [&](const Piece& piece) {
                 return Operands{{Op::kFrom, columns_of(x, piece[0])},
                                 {Op::kTo, columns_of(sorted, piece[0])},
                                 {Op::kPlaces, places}};
               }});
  }

  void combine_rows(const kl_tensor& sorted, const kl_tensor& places, const kl_tensor& routing, const kl_tensor& y) {
    using Op = op::CombineRows;
    call_.run({Op::kName, {Axis{y.shape[1]}, Axis{y.shape[0]}}, [&](const Piece& piece) {
                 const Range choices = times(piece[1], places.shape[0] / y.shape[0]);
                 return Operands{{Op::kFrom, columns_of(sorted, piece[0])},
                                 {Op::kTo, slice(y, piece[1], piece[0])},
                                 {Op::kPlaces, slice(places, choices)},
                                 {Op::kRouting, slice(routing, choices)}};
               }});
  }

  void apply_gate(const Gate& gate, const kl_tensor& products, const kl_tensor& y) {
    using Op = op::ApplyGate;
    const auto operands = [&](const Piece& piece) {
      const kl_tensor both = rows_of(products, piece[0]);
      return Operands{{Op::kGate, whole_.is_interleaved ? both : columns_of(both, {0, hidden_})},
                      {Op::kUp, whole_.is_interleaved ? kl_tensor{} : columns_of(both, {hidden_, products_})},
                      {Op::kY, rows_of(y, piece[0])}};
    };
    if (hidden_ > 0) call_.run({Op::kName, {Axis{y.shape[0]}}, operands, &gate});
  }

  Call& call_;
  const Layer& whole_;
  int64_t tokens_;
  int64_t choices_;   // For each token.
  int64_t products_;  // The length of a row of the first products, and of the gate's result.
  int64_t hidden_;
  Call::Temporary memory_{};
};

}  // namespace

void run_layer(Call& call, const Layer& layer) {
  if (element_count(layer.y) > 0) LayerRun(call, layer).run();
}

void run_many(Call& call, std::span<const MatmulProblem> products) {
  int64_t work = 0;
  for (const MatmulProblem& each : products) work += work_of(call, each);
  call.expect_work(work);
  for (size_t first = 0; first < products.size(); first += Fused::kMostMatrices) {
    const auto group = products.subspan(first, std::min<size_t>(Fused::kMostMatrices, products.size() - first));
    FusedStep fused{{}, {{Fused::kX, group[0].x.view}}};
    for (int i = 0; i < std::ssize(group); ++i) {
      fused.add(i, group[i].w, group[i].bias);
      fused.operands.emplace_back(Fused::y(i), group[i].y);
    }
    if (group.size() > 1 && group[0].tokens() > 0 && may_fuse(call) && call.can_run(fused.step())) {
      call.run(fused.step());
    } else {
      bool has_launched = false;
      for (MatmulProblem each : group) {
        each.options.follows_sibling = has_launched && !call.is_staged();
        multiply(call, each);
        has_launched = has_launched || each.y.shape[1] > 0;
      }
    }
  }
}

}  // namespace kernlet
