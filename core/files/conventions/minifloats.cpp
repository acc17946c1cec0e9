// FP8 and MXFP4 checkpoints. Their codes serve as they are.
#include "core/files/conventions/conventions.hpp"

namespace kernlet::files {
namespace {

constexpr int64_t kUsualBlock = 128;
constexpr std::string_view kBlocksSuffix = "_blocks";
constexpr int64_t kMxBlock = 32;

// The block that gives `scales` for `shape`. False if there is none.
bool choose_block(const Shape& shape, const Shape& scales, const Shape& stated, Encoding& encoding) {
  const auto matrix = shape.end() - 2;
  const int64_t matrices = element_count(Shape(shape.begin(), matrix));
  const auto gives = [&](int64_t rows, int64_t columns) {
    Shape wanted(shape.begin(), matrix);
    wanted.insert(wanted.end(), {divide_up(matrix[0], rows), divide_up(matrix[1], columns)});
    if (wanted != scales || rows > INT32_MAX || columns > INT32_MAX) return false;
    encoding.block_rows = static_cast<int32_t>(rows);
    encoding.block_size = static_cast<int32_t>(columns);
    return true;
  };
  const bool is_stated = stated.size() == 2 && stated[0] > 0 && stated[1] > 0;
  if (is_stated && gives(stated[0], stated[1])) return true;
  const int64_t count = element_count(scales);
  const bool is_column = scales.size() < shape.size() || scales.back() == 1;
  encoding.block_size = KL_BLOCK_WHOLE;
  if (count == 1) {
    encoding.block_rows = KL_BLOCK_WHOLE;
  } else if (is_column && count == matrices * matrix[0]) {
    encoding.block_rows = 1;
  } else if (is_column && count == matrices && matrix[0] <= INT32_MAX) {
    encoding.block_rows = static_cast<int32_t>(matrix[0]);
  } else {
    return !is_stated && gives(kUsualBlock, kUsualBlock);
  }
  return true;
}

}  // namespace

// Both names of the scale hold what the codes are multiplied by.
std::optional<Entry> find_fp8(Search& search, const std::string& key, const StoredTensor& tensor) {
  if ((tensor.type != "F8_E4M3" && tensor.type != "F8_E5M2") || tensor.shape.size() < 2) return std::nullopt;
  const std::string scales_key = key + (search.file.find(key + "_scale_inv") != nullptr ? "_scale_inv" : "_scale");
  if (search.file.find(scales_key) == nullptr) return std::nullopt;

  Entry entry{key, tensor.shape, {}, "fp8", {tensor.type == "F8_E4M3" ? "fp8_e4m3" : "fp8_e5m2"}, search.model_dtype()};
  search.claim_part(entry, KL_PART_CODES, key);
  const StoredTensor& scales = search.claim(entry, scales_key);
  if (float_dtype(scales.type) == 0) {
    entry.problem = formatted("its scales are {}; expected F32, F16 or BF16", scales.type);
  } else if (!choose_block(tensor.shape, scales.shape, search.config.quantization.block, entry.encoding)) {
    entry.problem =
        formatted("its shape {} and its scales' {} fit no block; config.json gives one as weight_block_size",
                  shape_text(tensor.shape), shape_text(scales.shape));
  }
  entry.convert = [scales_key](const TensorFile& file, LoadedQuantized& q) {
    const PlainTensor stored(scales_key, file.tensors.at(scales_key));
    auto* widened = q.own<float>(KL_PART_SCALES);
    for (size_t i = 0; i < q.view.parts[KL_PART_SCALES].bytes / sizeof(float); ++i) {
      widened[i] = load_float(stored.view().data, stored.view().dtype, static_cast<int64_t>(i));
    }
  };
  return entry;
}

std::optional<Entry> find_mxfp4(Search& search, const std::string& key, const StoredTensor& tensor) {
  const Shape& shape = tensor.shape;
  if (!key.ends_with(kBlocksSuffix) || tensor.type != "U8" || shape.size() < 2 || shape.back() != kMxBlock / 2)
    return std::nullopt;
  Entry entry{
      key.substr(0, key.size() - kBlocksSuffix.size()),        {shape.begin(), shape.end() - 1}, {}, "mxfp4", {"mxfp4"},
      search.config.dtype != 0 ? search.config.dtype : KL_BF16};
  entry.shape.back() *= kMxBlock;
  search.claim_part(entry, KL_PART_CODES, key);
  search.claim_part(entry, KL_PART_SCALES, entry.name + "_scales");
  return entry;
}

}  // namespace kernlet::files
