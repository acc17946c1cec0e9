#include "plugins/families/compress/api/arrays.hpp"

namespace kernlet {
namespace {

using namespace compressed;

using Op = op::Decompress;

Selection box_in(const ArrayAndStream& array, const kl_box& box, int64_t number) {
  Selection wanted{
      .first = 0, .count = array.count(), .rank = array.view.rank, .shape = {}, .starts = {}, .lengths = {}};
  const std::span shape(box.shape, array.view.rank);
  bool is_inside = checked_size(shape).has_value();
  for (int axis = 0; axis < array.view.rank && is_inside; ++axis) {
    wanted.shape[axis] = box.shape[axis];
    wanted.starts[axis] = box.starts[axis];
    wanted.lengths[axis] = array.view.shape[axis];
    is_inside = box.starts[axis] >= 0 && box.starts[axis] <= box.shape[axis] - array.view.shape[axis];
  }
  if (!is_inside) {
    fail(KL_INVALID, "options.boxes[{}] starts at {} in an array of shape {}, so {} of shape {} does not lie inside",
         number, shape_text({box.starts, shape.size()}), shape_text(shape), array.name,
         shape_text(shape_of(array.view)));
  }
  return wanted;
}

// A stream that the host can read. Its header and index are checked first, and only the parts wanted need travel.
// Chunks count as one row of bricks.
class HostStream {
 public:
  HostStream(const ArrayAndStream& array, const Request& request)
      : packed_(array.packed), header_(read_header(array.packed_name.c_str(), packed_.data, array.capacity())) {
    const Selection& wanted = request.wanted;
    if (!header_.holds(array.values.dtype, wanted, request.whole)) refuse(array, request);
    if (array.count() == 0) return;
    const i64 count = header_.count();
    grid_ = has_bricks()
                ? header_.grid()
                : BrickGrid{count, {1, 1, count}, {1, 1, kChunkLength}, {1, 1, chunk_count(count)}, false, true};
    around_ = grid_.around(wanted);
    chunks_start_ = header_.chunks_start();
    const u64 all_chunks = header_.stream_bytes - chunks_start_;
    const Brick first = grid_.brick(around_, 0);
    for (int64_t chunk = first.number, last = grid_.brick(around_, around_.size() - 1).number; chunk <= last; ++chunk) {
      const u64 start = start_of(chunk);
      const u64 end = start_of(chunk + 1);
      if (end > all_chunks || !(has_bricks() ? is_brick_span(start, end, grid_, header_.dtype())
                                             : is_chunk_span(start, end, kChunkLength, header_.dtype()))) {
        const Brick own = grid_.brick({{}, {grid_.bricks[0], grid_.bricks[1], grid_.bricks[2]}}, chunk);
        fail(KL_BAD_DATA, "{} is damaged where its index points to element {}", array.packed_name,
             std::max(grid_.pitches().offset(own.corner), wanted.begin()));
      }
      largest_chunk_ = std::max(largest_chunk_, static_cast<int64_t>(end - start));
    }
  }

  [[nodiscard]] bool has_bricks() const { return header_.has_bricks(); }
  [[nodiscard]] const BrickGrid& grid() const { return grid_; }
  [[nodiscard]] const BrickBox& around() const { return around_; }

  // The header, the entries of the index that bound these chunks, and the chunks.
  [[nodiscard]] Operands parts_for(Range numbers, bool is_only_piece) const {
    const auto entry_at = [&](int64_t entry) { return header_.bytes() + entry * kIndexEntryBytes; };
    const auto chunk_at = [&](int64_t chunk) { return static_cast<int64_t>(chunks_start_ + start_of(chunk)); };
    Operand index(Op::kIndex,
                  slice(packed_, {entry_at(std::max<int64_t>(numbers.begin - 1, 0)), entry_at(numbers.end)}));
    Operand chunks(Op::kChunks, slice(packed_, {chunk_at(numbers.begin), chunk_at(numbers.end)}));
    if (!is_only_piece) {
      index.most_bytes = (numbers.length() + 1) * kIndexEntryBytes;
      chunks.most_bytes = numbers.length() * largest_chunk_;
    }
    return {{Op::kStream.named("the header"), slice(packed_, {0, header_.bytes()})}, index, chunks};
  }

 private:
  [[noreturn]] void refuse(const ArrayAndStream& array, const Request& request) const {
    if (request.wanted.is_box()) {
      fail(KL_INVALID, "{} is for a box in {} of shape {}, but {} holds {} of shape {}", array.name,
           dtype_name(array.values.dtype),
           shape_text(Shape(request.wanted.shape, request.wanted.shape + request.wanted.rank)), array.packed_name,
           dtype_name(header_.dtype()), shape_text(Shape(header_.shape, header_.shape + header_.rank)));
    }
    fail(KL_INVALID, "{} is for {} values of {}{}, but {} holds {} of {}", array.name, array.count(),
         dtype_name(array.values.dtype), request.whole < 0 ? formatted(" from index {} on", request.wanted.first) : "",
         array.packed_name, header_.count(), dtype_name(header_.dtype()));
  }

  [[nodiscard]] u64 start_of(int64_t chunk) const {
    u64 start = 0;
    if (chunk > 0)
      std::memcpy(&start, advance(packed_.data, header_.bytes() + (chunk - 1) * kIndexEntryBytes), sizeof(start));
    return start;
  }

  kl_tensor packed_;
  Header header_;
  BrickGrid grid_;
  BrickBox around_{};
  int64_t chunks_start_ = 0;
  int64_t largest_chunk_ = 0;
};

// Cuts along the output. Only a range of chunks is passed in parts, since its pieces need few of them.
void decode_by_output(Call& call, const ArrayAndStream& array, const Request& whole,
                      const std::optional<HostStream>& on_host) {
  const bool has_bricks = on_host && on_host->has_bricks();
  const bool is_in_parts = on_host && !has_bricks && !whole.wanted.is_box();
  Request request = whole;
  const auto options_of = [&](const Piece& piece) {
    request.wanted.first = whole.wanted.first + piece[0].begin;
    request.wanted.count = std::min(piece[0].end, array.count()) - piece[0].begin;
    request.first_chunk = is_in_parts ? request.first_flat_chunk() : 0;
    return OptionsView(&request);
  };
  const auto operands = [&](const Piece& piece) {
    const Range own{piece[0].begin, std::min(piece[0].end, array.count())};
    const Range numbers{(whole.wanted.first + own.begin) / kChunkLength, chunk_count(whole.wanted.first + own.end)};
    Operands result = is_in_parts ? on_host->parts_for(numbers, own.length() == array.count())
                                  : Operands{{Op::kStream, array.packed}};
    result.emplace_back(Op::kY, slice(array.values, own));
    return result;
  };
  // The device checks a stream's header even if no value is wanted, so this step is never empty.
  call.run(
      {.operation = whole.wanted.is_box() ? op::DecompressBox::kName : Op::kName,
       .axes = {Axis{.length = std::max<int64_t>(array.count(), 1),
                     .step = has_bricks ? on_host->grid().sides[0] * on_host->grid().pitches().plane : kChunkLength}},
       .operands = operands,
       .options_of = options_of});
}

// For a stream that must travel. An output on the device takes its values from each piece. One on the host takes whole
// pieces, or if it is for less than all the array, the host picks its values from them.
void decode_by_stream(Call& call, const ArrayAndStream& array, const Request& whole, const HostStream& stream) {
  const BrickGrid& grid = stream.grid();
  const Axes axes = axes_of(grid, stream.around());
  const bool takes_pieces = array.values.device == KL_CPU;
  const bool picks = takes_pieces && array.count() != grid.values;
  Request request = whole;
  std::optional<BrickPiece> current;
  Step step{.operation = whole.wanted.is_box() ? op::DecompressBox::kName : Op::kName, .axes = axes, .operands = {}};
  step.options_of = [&](const Piece& piece) {
    const BrickPiece& own = current.emplace(grid, axes, piece);
    request.first_chunk = own.numbers().begin;
    request.part = own.bricks;
    if (takes_pieces && stream.has_bricks()) request.pitches = own.pitches(true);
    if (takes_pieces && !stream.has_bricks()) request.wanted = Selection::range(own.corner[2], own.lengths[2]);
    return OptionsView(&request);
  };
  step.operands = [&](const Piece& piece) {
    const BrickPiece own(grid, axes, piece);
    Operands result = stream.parts_for(own.numbers(), piece == whole_of(axes));
    if (picks) {
      result.emplace_back(Op::kY.with(Access::kCollect), host_tensor(nullptr, array.values.dtype, {size_of(piece)}));
    } else {
      result.emplace_back(Op::kY, takes_pieces ? own.part_of(array.values) : array.values);
    }
    return result;
  };
  std::vector<std::byte> fetched;
  if (picks) {
    step.collect = [&](const Operands& on_device) {
      const Region room = operand_in(on_device, Op::kY).buffer(0);
      fetched.resize(room.bytes());
      call.copy(room, {fetched.data(), room.bytes()});
      const int64_t size = element_bytes(array.values.dtype);
      const auto& [corner, lengths] = std::tie(current->corner, current->lengths);
      for (int64_t row = 0; row < lengths[0] * lengths[1]; ++row) {
        const int64_t index =
            grid.pitches().offset({corner[0] + row / lengths[1], corner[1] + row % lengths[1], corner[2]});
        whole.wanted.for_each_run(index, std::min<int64_t>(lengths[2], grid.values - index),
                                  [&](int64_t offset, Selection::Run run) {
                                    std::memcpy(advance(array.values.data, run.place * size),
                                                &fetched[(row * lengths[2] + offset) * size], run.length * size);
                                  });
      }
    };
  }
  call.run(step);
}

void decode_together(Call& call, const std::vector<ArrayAndStream>& arrays, const std::vector<int64_t>& group,
                     const std::vector<Request>& requests) {
  using Many = op::DecompressMany;
  std::vector<Many::Array> listed;
  listed.reserve(group.size());
  for (const int64_t i : group) listed.push_back({requests[i].wanted.first, requests[i].earlier_values});
  const auto operands = [&](const Piece& piece) {
    Operands all;
    all.reserve(2 * piece[0].length());
    for (int64_t i = 0; i < piece[0].length(); ++i) {
      all.emplace_back(Many::of_array(i, Many::kPacked), arrays[group[piece[0].begin + i]].packed);
      all.emplace_back(Many::of_array(i, Many::kY), arrays[group[piece[0].begin + i]].values);
    }
    return all;
  };
  std::vector<int64_t> memory;
  const auto options_of = [&](const Piece& piece) {
    return options_for_many<Many>(memory, {0, requests[0].whole < 0},
                                  std::span(listed).subspan(piece[0].begin, piece[0].length()));
  };
  call.run(
      {.operation = Many::kName, .axes = {Axis{std::ssize(group)}}, .operands = operands, .options_of = options_of});
}

kl_decompress_options read_options(const kl_decompress_options* given) {
  const kl_decompress_options options = read_struct("options", given);
  if (options.starts != nullptr && options.boxes != nullptr)
    fail(KL_INVALID, "options has both starts and boxes; choose one");
  return options;
}

void decompress(Call& call, int64_t count, const kl_tensor* packed, const kl_tensor* y, const int64_t* starts,
                const kl_box* boxes) {
  const std::vector<ArrayAndStream> arrays = read_arrays(count, "y", y, packed);
  std::vector<Request> requests(count);
  Operands operands;
  operands.reserve(2 * count + 2);
  int64_t work = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t first = starts != nullptr ? starts[i] : 0;
    if (first < 0 || first > kLargestSize)
      fail(KL_INVALID, "options.starts[{}] is {}, which is negative or too large", i, first);
    requests[i].wanted = boxes != nullptr ? box_in(arrays[i], boxes[i], i) : Selection::range(first, arrays[i].count());
    requests[i].whole = starts != nullptr || requests[i].wanted.is_box() ? -1 : arrays[i].count();
    requests[i].capacity = arrays[i].capacity();
    requests[i].earlier_values = work;
    operands.emplace_back(arrays[i].packed_name.c_str(), Access::kRead, arrays[i].packed);
    operands.emplace_back(arrays[i].name.c_str(), Access::kWrite, arrays[i].values);
    work += arrays[i].count();
  }
  call.begin(std::move(operands), {Op::kName, op::DecompressBox::kName, op::DecompressMany::kName});
  call.expect_work(work);

  std::vector<std::optional<HostStream>> on_host(count);
  for (int64_t i = 0; i < count; ++i) {
    if (arrays[i].packed.device == KL_CPU && call.may_read_operands()) on_host[i].emplace(arrays[i], requests[i]);
  }
  if (count > 1 && boxes == nullptr && call.is_on_gpu() && !call.is_staged()) {
    for (const std::vector<int64_t>& group : by_type(arrays, [](int64_t) { return true; }))
      decode_together(call, arrays, group, requests);
    return;
  }
  for (int64_t i = 0; i < count; ++i) {
    const std::optional<HostStream>& stream = on_host[i];
    if (stream && arrays[i].count() == 0) continue;
    if (stream && call.is_staged() && (stream->has_bricks() || requests[i].wanted.is_box())) {
      decode_by_stream(call, arrays[i], requests[i], *stream);
    } else {
      decode_by_output(call, arrays[i], requests[i], stream);
    }
  }
}

void decompress(Call& call, int64_t count, const kl_tensor* packed, const kl_tensor* y,
                const kl_decompress_options* given) {
  const kl_decompress_options options = read_options(given);
  decompress(call, count, packed, y, options.starts, options.boxes);
}

}  // namespace
}  // namespace kernlet

using namespace kernlet;

kl_status kl_decompress(kl_context* context, int64_t count, const kl_tensor* packed, const kl_tensor* y,
                        const kl_decompress_options* options, const kl_call* call) {
  return run_operation(__func__, context, call, [&](Call& current) { decompress(current, count, packed, y, options); });
}

kl_status kl_decompress_scratch(kl_context* context, int64_t count, const kl_tensor* packed, const kl_tensor* y,
                                const kl_decompress_options* options, uint64_t* bytes) {
  return measure_operation(__func__, context, bytes,
                           [&](Call& current) { decompress(current, count, packed, y, options); });
}

kl_status kl_decompress_plan(kl_context* context, int64_t count, const kl_tensor* packed, const kl_tensor* y,
                             const kl_decompress_options* options, const kl_plan_options* plan_options,
                             kl_plan** plan) {
  kl_decompress_options own{};
  const kl_status status = guarded(__func__, [&] {
    required("plan", plan) = nullptr;
    own = read_options(options);
  });
  if (status != KL_OK) return status;
  return plan_operation(
      {__func__, context, plan_options, plan},
      [count](Call& call, const auto*... kept) { decompress(call, count, kept...); }, argument("packed", packed, count),
      argument("y", y, count), argument("options.starts", own.starts, count),
      ArgumentOf<kl_box>{{"options.boxes", own.boxes, Argument::Kind::kNumbers, sizeof(kl_box), count, {}}});
}
