// The structs that ggml and its backends share. Their layouts are the same in every version that Host accepts.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

namespace kernlet::ggml {

constexpr int kDims = 4;
constexpr int kParameters = 16;
constexpr int kSources = 10;

struct Buffer;

// ggml_tensor. Its axes are innermost first, and its strides count bytes.
struct Tensor {
  enum Flag : uint8_t { kOutput = 2, kCompute = 16 };

  int32_t type;
  Buffer* buffer;
  int64_t ne[kDims];
  size_t nb[kDims];
  int32_t op;
  int32_t parameters[kParameters];
  int32_t flags;
  Tensor* src[kSources];
  Tensor* view_src;  // The tensor that owns the memory.
  size_t view_offset;
  void* data;
  char name[64];
  void* extra;
  char padding[8];

  [[nodiscard]] int64_t count() const { return ne[0] * rows(); }
  [[nodiscard]] int64_t rows() const { return ne[1] * ne[2] * ne[3]; }
  [[nodiscard]] float real(int parameter) const { return std::bit_cast<float>(parameters[parameter]); }
  [[nodiscard]] const Tensor& root() const { return view_src != nullptr ? *view_src : *this; }
};

// ggml_cgraph. A graph may be a range of a larger one's nodes, and then counts the uses in all of that.
struct Cgraph {
  int32_t capacity;
  int32_t node_count;
  int32_t leaf_count;
  Tensor** nodes;
  Tensor** gradients;
  Tensor** gradient_sums;
  Tensor** leaves;
  int32_t* use_counts;  // For each slot of the hash set, which probes linearly from a tensor's address over 16.
  size_t slots;
  uint32_t* slot_is_used;  // A bit for each.
  Tensor** slot_keys;
  int32_t order;
  uint64_t uid;  // Only if Host::has_graph_uids. Graphs that share one that is not 0 are the same.
};

// ggml_backend_dev_props.
struct DeviceProperties {
  const char* name;
  const char* description;
  size_t memory_free;
  size_t memory_total;
  int32_t type;
  const char* pci_address;
  bool is_asynchronous;
  bool has_host_buffers;
  bool wraps_host_memory;
  bool has_events;
  bool supports_mmap;  // Before ggml 0.20 this is padding.
};

// ggml_backend_event.
struct Event {
  void* device;
  void* context;
};

constexpr int32_t kGpuDevice = 1;

// ggml_status.
enum Status : int32_t { kAllocationFailed = -2, kFailed = -1, kSuccess = 0 };  // NOLINT(performance-enum-size)

}  // namespace kernlet::ggml
