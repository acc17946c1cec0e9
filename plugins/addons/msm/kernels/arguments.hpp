// What the kernels receive. The CPU's kernels read the operands through the same structs.
#pragma once

#include "plugins/addons/msm/kernels/math/windows.hpp"
#include "plugins/kernels/base.hpp"

namespace kernlet::msm {

// These three have the values of kernlet/msm.h, which device code cannot include.
enum class PointEncoding : u8 { kMontgomery, kPlain, kFlagged, kPrepared, kZcash, kGnark, kArkworks, kEip };
enum class ScalarEncoding : u8 { kLittleEndian, kBigEndian, kMontgomery };
enum class Fault : u16 { kNone = 0, kBadFlags = 0x4D00, kNotReduced, kNotOnCurve, kNotInSubgroup };

enum class Checks : u8 { kNothing, kCurve, kSubgroup };

struct Form {
  PointEncoding encoding;
  int bytes;

  [[nodiscard]] KL_PORTABLE constexpr bool is_serialized() const { return encoding >= PointEncoding::kZcash; }
};

// [copies, rows, terms] of scalars or points. Its strides are in bytes, and 0 along an axis that repeats.
struct Table {
  u8* data;
  i64 copy_stride;
  i64 row_stride;
  i64 term_stride;

  [[nodiscard]] KL_PORTABLE u8* at(i64 row, i64 term, int copy = 0) const {
    return data + copy * copy_stride + row * row_stride + term * term_stride;
  }
};

// What a row of a sum has so far, in any number of pieces: the sum of 2^i slots[i]. Zeros are an empty one.
template <class Point>
struct Total {
  Point slots[kDigitBits];
  alignas(16) u32 has_fault;
};

struct Totals {
  u8* data;
  i64 stride;

  template <class Point>
  [[nodiscard]] KL_PORTABLE Total<Point>& of(i64 row) const {
    return *reinterpret_cast<Total<Point>*>(data + row * stride);
  }
};

struct ConvertArguments {
  Table input;
  Table output;  // Without data, the points are only checked.
  Form input_form;
  Form output_form;
  Checks checks;
  int copies;
  i64 rows;
  i64 terms;
  i64 first_index;  // In the whole call, for a fault.
  i64 whole_terms;
  Totals totals;     // Of a sum, if this is a part of one.
  i64 sharing_rows;  // Of that sum, for each row here.
  kernels::Report* report;
};

struct GenerateArguments {
  Table scalars;
  Table output;
  ScalarEncoding encoding;
  i64 rows;
  i64 terms;
};

struct FinishArguments {
  Totals totals;
  Table output;  // With a term for each row.
  Form form;
};

// The rest is for GPUs. A piece's buckets are numbered through [rows, sets, buckets], and its digits through
// [rows, sets, copies, terms]. Magnitude m has bucket m % buckets of its set.
//
// A digit's key is twice its bucket, plus 1 if it is negative. Its entry is its point's offset in kEntryUnit, which
// is even, plus the same.
constexpr int kEntryUnit = 8;
constexpr u32 kNoKey = ~0U;

struct DigitsArguments {
  Table scalars;
  ScalarEncoding encoding;
  Windows windows;
  u32 rows;
  u32 terms;
  u32* keys;
  u32* counters;  // It clears them.
  u32 counter_count;
};

struct alignas(8) KeyedEntry {
  u32 key;
  u32 entry;
};

// One pass of a counting sort, by key >> shift.
struct SortArguments {
  static constexpr int kItems = 16;    // For each thread.
  static constexpr int kBinBits = 11;  // A block counts 2^this neighbouring bins in shared memory.

  const u32* keys;          // The first pass reads these,
  const KeyedEntry* pairs;  // and a second these.
  u32 count;                // Of keys.
  const u32* pair_count;
  int shift;
  u32* bins;                 // Their counts, then their starts, and after scattering their ends.
  KeyedEntry* sorted_pairs;  // If a second pass follows.
  u32* entries;

  u32 terms;
  u32 copies;
  u32 sets;
  u32 copy_stride;  // Of the points, as entries.
  u32 row_stride;
  u32 term_stride;
};

// Turns counts into starts.
struct ScanArguments {
  static constexpr int kItems = 16;  // For each thread.

  u32* bins;
  u32 count;
  u32* tile_sums;
  int rounds;    // Each bin is padded to a multiple of 2^this,
  u32* entries;  // with kNoKey at its start here.
};

// Sums each group of 2^rounds sorted entries to an affine point.
struct PairArguments {
  const u8* points;
  const u32* entries;
  const u32* entry_count;
  int rounds;
  u32 most_groups;  // Of a thread at once.
  u8* room;         // For each thread, 3/4 of a point for each entry of those groups.
  u8* sums;
  u32* tickets;  // It starts at 0.
};

// Each thread sums an equal run of the sorted entries. If its first bucket began in an earlier run, that part of the
// sum is the thread's leftover, and the bucket is its owner.
struct Leftovers {
  u8* points;
  u32* owners;  // Or kNoKey.
  u32 count;
};

struct AccumulateArguments {
  const u8* points;
  const u32* entries;  // Without them, the points are the sums of groups, in their order.
  const u32* ends;     // Of each bucket's entries.
  int rounds;
  u32 bucket_count;
  u8* buckets;
  Leftovers leftovers;
};

struct MergeArguments {
  u8* buckets;
  Leftovers leftovers;
  Leftovers next;  // One for each block.
};

constexpr int kTeam = 8;  // The lanes that share an addition.

struct FoldArguments {
  u8* buckets;
  const u32* ends;
  Windows windows;
  int level;  // From 0 to windows.bits - 1, which adds to the totals.
  u32 additions;
  bool is_in_teams;  // Never at level 0, which also clears the empty buckets.
  Totals totals;
};

}  // namespace kernlet::msm
