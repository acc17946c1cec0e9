// Who reads and writes what in a graph, and so which nodes may run together.
//
// ggml's allocator has given each tensor memory that is free from its own node to its last reader. A group of nodes
// runs at the place of its first, so the others are hoisted. That is safe for a private result, which Program can move.
#pragma once

#include <unordered_map>
#include <vector>

#include "packaging/ggml/graph/geometry.hpp"

namespace kernlet::ggml {

using Nodes = std::vector<const Tensor*>;

class Dataflow {
 public:
  explicit Dataflow(const Cgraph& graph);

  // The nodes that compute something, in order.
  [[nodiscard]] const Nodes& work() const { return work_; }
  // Those after `node` that have not run, as far as a fusion looks.
  [[nodiscard]] Nodes pending_after(const Tensor& node) const;
  [[nodiscard]] bool has_run(const Tensor& node) const { return facts_.at(&node).has_run; }
  // It is work of this graph that has not run.
  [[nodiscard]] bool is_pending(const Tensor& tensor) const;
  void mark_run(const Tensor& node) { facts_.at(&node).has_run = true; }

  // The work that takes this very tensor or a view of it as a source, in order.
  [[nodiscard]] const Nodes& readers_of(const Tensor& tensor) const { return facts_.at(&tensor).readers; }
  // The same for any tensor in its memory.
  [[nodiscard]] const Nodes& all_readers_of(const Tensor& tensor) const {
    return facts_.at(&tensor.root()).all_readers;
  }
  // Its only reader, if that is of this kind.
  [[nodiscard]] const Tensor* next(const Tensor* tensor, Op op) const;

  // Its memory is made by a node of this graph, and nothing outside will look at it.
  [[nodiscard]] bool is_private(const Tensor& tensor) const { return facts_.at(&tensor.root()).is_private; }
  // Only the node that makes its memory writes it.
  [[nodiscard]] bool is_written_once(const Tensor& tensor) const {
    return facts_.at(&tensor.root()).writers.size() == 1;
  }
  [[nodiscard]] bool is_constant(const Tensor& tensor) const { return facts_.at(&tensor.root()).writers.empty(); }

  // Whether the group can run now, in place of its first node, and write only the results among its nodes.
  [[nodiscard]] bool can_fuse(const Nodes& group, const Nodes& results) const;

 private:
  struct Facts {
    int position = -1;  // In the work.
    int uses = 0;
    bool has_run = false;
    Nodes readers;
    // These are for a tensor that owns its memory, and cover its views.
    bool is_private = false;
    Nodes writers;
    Nodes all_readers;
  };

  void find_private(const Cgraph& graph);
  [[nodiscard]] int position_of(const Tensor* node) const { return facts_.at(node).position; }
  // Whether those of `others` that come before `node` have run, or are in the group.
  [[nodiscard]] bool follows(const Tensor* node, const Nodes& others, const Nodes& group) const;
  [[nodiscard]] bool can_write_early(const Tensor* result, const Nodes& group) const;

  std::unordered_map<const Tensor*, Facts> facts_;
  Nodes work_;
};

// Equal for graphs that lower to the same program.
uint64_t fingerprint_of(const Cgraph& graph);

}  // namespace kernlet::ggml
