#include "plugins/families/compress/api/arrays.hpp"

#include <cmath>

#include "core/api/arguments.hpp"

namespace kernlet {

using namespace compressed;

static_assert(+kNoRoom == KL_CAUSE_NO_ROOM && +kNotAStream == KL_CAUSE_NOT_A_STREAM && +kCut == KL_CAUSE_CUT &&
              +kDamaged == KL_CAUSE_DAMAGED && +kTooNew == KL_CAUSE_TOO_NEW && +kOtherArray == KL_CAUSE_OTHER_ARRAY);
static_assert(F64::kDtype == KL_F64 && F8E4m3::kDtype == KL_F8_E4M3 && F8E5m2::kDtype == KL_F8_E5M2 &&
              kMostAxes == KL_MAX_RANK && kMostDecodedBytes == kLargestSize &&
              sizeof(Header) == KL_LARGEST_STREAM_HEADER);

kl_tensor read_compressible(const char* name, const kl_tensor* given) {
  if (!is_compressible(required(name, given).dtype)) {
    fail(KL_INVALID, "{}.dtype is {}; expected f32, f64, f16, bf16 or FP8", name, dtype_name(given->dtype));
  }
  return read_tensor(name, given);
}

kl_tensor read_exact_vector(const char* name, const kl_tensor* given, int32_t dtype, int64_t count) {
  const kl_tensor tensor = read_tensor(name, given);
  if (tensor.dtype != dtype || element_count(tensor) != count) {
    fail(KL_INVALID, "{} is {} of shape {}; expected {} of shape [{}]", name, dtype_name(tensor.dtype),
         shape_text(shape_of(tensor)), dtype_name(dtype), count);
  }
  return as_vector(name, tensor);
}

std::vector<ArrayAndStream> read_arrays(int64_t count, const char* name, const kl_tensor* arrays,
                                        const kl_tensor* packed) {
  if (count < 0) fail(KL_INVALID, "count is {}; expected the number of arrays", count);
  std::vector<ArrayAndStream> result;
  for (int64_t i = 0; i < count; ++i) {
    ArrayAndStream& each = result.emplace_back();
    const std::string index = count == 1 ? "" : formatted("[{}]", i);
    each.name = name + index;
    each.packed_name = "packed" + index;
    each.view = read_compressible(each.name.c_str(), &required(name, arrays) + i);
    each.values = as_vector(each.name.c_str(), each.view);
    each.view.data = nullptr;
    const char* packed_name = each.packed_name.c_str();
    each.packed = as_vector(packed_name, read_tensor(packed_name, &required("packed", packed) + i));
    if (each.packed.dtype != KL_U8)
      fail(KL_INVALID, "{}.dtype is {}; expected u8", packed_name, dtype_name(each.packed.dtype));
    if (each.packed.device != KL_CPU && !is_aligned(each.packed.data, sizeof(u32))) {
      fail(KL_INVALID, "{}.data is {}; on a GPU a stream starts at a multiple of 4 bytes", packed_name,
           each.packed.data);
    }
  }
  return result;
}

Axes axes_of(const BrickGrid& grid, const BrickBox& box) {
  Axes axes;
  for (int i = 0; i < 3; ++i) {
    const int64_t origin = box.first[i] * grid.sides[i];
    axes[i] = {.length = std::min<int64_t>(box.count[i] * grid.sides[i], grid.extents[i] - origin),
               .step = grid.sides[i],
               .origin = origin,
               .is_cut_first = true};
  }
  return axes;
}

BrickPiece::BrickPiece(const BrickGrid& grid, const Axes& axes, const Piece& piece) : grid_(grid) {
  for (int i = 0; i < 3; ++i) {
    corner[i] = axes[i].origin + piece[i].begin;
    lengths[i] = piece[i].length();
    bricks.first[i] = corner[i] / grid.sides[i];
    bricks.count[i] = divide_up(lengths[i], grid.sides[i]);
  }
  // The last plane may lack rows.
  if (lengths[0] == 1)
    lengths[1] = std::min(lengths[1], divide_up(grid.values, grid.extents[2]) - corner[0] * grid.extents[1]);
}

Range BrickPiece::numbers() const {
  return {grid_.brick(bricks, 0).number, grid_.brick(bricks, bricks.size() - 1).number + 1};
}

Pitches BrickPiece::pitches(bool is_packed) const {
  Pitches own = is_packed ? Pitches{lengths[1] * lengths[2], lengths[2], 0} : grid_.pitches();
  own.skipped = own.offset(corner);
  return own;
}

kl_tensor BrickPiece::part_of(const kl_tensor& values) const {
  const Pitches whole = grid_.pitches();
  const int64_t first = whole.offset(corner);
  kl_tensor part = slice(values, {first, std::min<int64_t>(first + lengths[0] * whole.plane, grid_.values)});
  if (bricks.count[1] == grid_.bricks[1] && bricks.count[2] == grid_.bricks[2]) return part;
  return {part.data,
          part.device,
          part.device_id,
          part.dtype,
          KL_MAX_AXES,
          1,
          {1, lengths[0], lengths[1], lengths[2]},
          {lengths[0] * whole.plane, whole.plane, whole.row, 1}};
}

std::vector<std::vector<int64_t>> by_type(const std::vector<ArrayAndStream>& arrays,
                                          const std::function<bool(int64_t)>& takes) {
  std::vector<std::vector<int64_t>> groups;
  for (int64_t i = 0; i < std::ssize(arrays); ++i) {
    if (!takes(i)) continue;
    const auto alike =
        std::ranges::find(groups, arrays[i].view.dtype, [&](const auto& group) { return arrays[group[0]].view.dtype; });
    (alike != groups.end() ? *alike : groups.emplace_back()).push_back(i);
  }
  return groups;
}

Header read_header(const char* name, const void* stream, uint64_t available) {
  Header header{};
  if (available > 0)
    std::memcpy(&header, &required(name, static_cast<const char*>(stream)),
                std::min<uint64_t>(available, sizeof(header)));
  switch (header.check(available)) {
    case kSound: return header;
    case kNotAStream: fail(KL_BAD_DATA, "{} is not a stream that kernlet compressed", name);
    case kTooNew:
      if (header.version <= kVersion)
        fail(KL_UNSUPPORTED, "{} uses a feature of a later version; install a newer kernlet", name);
      fail(KL_UNSUPPORTED,
           "{} is a stream of the later version {}, and this release reads up to {}; install a newer kernlet", name,
           header.version, kVersion);
    case kCut:
      if (available < static_cast<u64>(header.bytes())) fail(KL_BAD_DATA, "{} is cut short inside its header", name);
      fail(KL_BAD_DATA, "{} is cut short: it has {} of its {} bytes", name, available, header.stream_bytes);
    default: fail(KL_BAD_DATA, "{} has a damaged header", name);
  }
}

}  // namespace kernlet

using namespace kernlet;

kl_status kl_compressed_describe(const void* header, uint64_t available, kl_compressed_info* info) {
  return guarded(__func__, [&] {
    const uint32_t size = required("info", info).size;
    if (size < sizeof(*info) || size > kLargestStruct) {
      fail(KL_INVALID, "info.size is {}; set it to the size of the struct, {}", size, sizeof(*info));
    }
    const Header read = read_header("the input", header, available);
    const bool has_fill = !std::isnan(read.fill);
    std::memset(info, 0, size);
    *info = {.size = size,
             .flags = (has_fill ? uint32_t{KL_COMPRESS_FILL} : 0) |
                      (read.flags != 0 ? uint32_t{KL_COMPRESS_COMPLEX} : 0) |
                      (read.version > 1 ? uint32_t{KL_COMPRESS_HIGH} : 0),
             .version = read.version,
             .stream_bytes = read.stream_bytes,
             .bound = read.bound,
             .fill = has_fill ? read.fill : 0,
             .view = host_tensor(nullptr, read.dtype(), Shape(read.shape, read.shape + read.rank))};
  });
}
