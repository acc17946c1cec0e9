// Checks on the arguments that compressing and decompressing share.
#pragma once

#include "core/api/plans.hpp"
#include "core/formats/compressed/container.hpp"
#include "plugins/families/compress/operations.hpp"

namespace kernlet {

// A tensor of f32, f64, f16, bf16 or FP8.
kl_tensor read_compressible(const char* name, const kl_tensor* given);

// A vector with exactly that many elements of that type.
kl_tensor read_exact_vector(const char* name, const kl_tensor* given, int32_t dtype, int64_t count);

// One of a call's arrays, with its stream.
struct ArrayAndStream {
  std::string name;
  std::string packed_name;
  kl_tensor view;  // Its shape, without data.
  kl_tensor values;
  kl_tensor packed;

  [[nodiscard]] int64_t count() const { return values.shape[0]; }
  [[nodiscard]] int64_t capacity() const { return packed.shape[0]; }
};

std::vector<ArrayAndStream> read_arrays(int64_t count, const char* name, const kl_tensor* arrays,
                                        const kl_tensor* packed);

// The numbers of the arrays that one launch `takes`, in a group for each type.
std::vector<std::vector<int64_t>> by_type(const std::vector<ArrayAndStream>& arrays,
                                          const std::function<bool(int64_t)>& takes);

// Lays out the options of an operation on many arrays in `memory`.
template <class Op>
OptionsView options_for_many(std::vector<int64_t>& memory, typename Op::Options shared,
                             std::span<const typename Op::Array> each) {
  shared.arrays = std::ssize(each);
  memory.resize((sizeof(shared) + each.size_bytes()) / sizeof(int64_t));
  std::memcpy(memory.data(), &shared, sizeof(shared));
  std::memcpy(advance(memory.data(), sizeof(shared)), each.data(), each.size_bytes());
  return {memory.data(), memory.size() * sizeof(int64_t)};
}

// The planes, rows and columns of a box of bricks. Their pieces keep the order of the stream.
Axes axes_of(const compressed::BrickGrid& grid, const compressed::BrickBox& box);

class BrickPiece {
 public:
  BrickPiece(const compressed::BrickGrid& grid, const Axes& axes, const Piece& piece);

  // From its first brick to past its last.
  [[nodiscard]] Range numbers() const;
  // Its part of all the array's values, and the pitches of that part in its place or in a packed copy.
  [[nodiscard]] kl_tensor part_of(const kl_tensor& values) const;
  [[nodiscard]] compressed::Pitches pitches(bool is_packed) const;

  compressed::BrickBox bricks{};
  i64 corner[3]{};
  i64 lengths[3]{};

 private:
  const compressed::BrickGrid& grid_;
};

// Checks the header of a stream in host memory, and throws what is wrong with it.
compressed::Header read_header(const char* name, const void* stream, uint64_t available);

}  // namespace kernlet
