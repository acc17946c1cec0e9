#include "packaging/ggml/graph/dataflow.hpp"

#include <algorithm>
#include <cstring>

#include "packaging/ggml/host/host.hpp"

namespace kernlet::ggml {
namespace {

std::span<Tensor* const> nodes_of(const Cgraph& graph) { return {graph.nodes, static_cast<size_t>(graph.node_count)}; }

bool contains(const Nodes& nodes, const Tensor* node) { return std::ranges::find(nodes, node) != nodes.end(); }

void add_once(Nodes& nodes, const Tensor* node) {
  if (nodes.empty() || nodes.back() != node) nodes.push_back(node);
}

}  // namespace

Dataflow::Dataflow(const Cgraph& graph) {
  const Host& host = Host::get();
  facts_.reserve(2 * static_cast<size_t>(graph.node_count));
  for (const Tensor* node : nodes_of(graph)) {
    const bool is_work = op_of(*node) != Op::kView && host.is_computed(*node) && node->count() > 0;
    facts_[node].position = is_work ? static_cast<int>(work_.size()) : -1;
    Facts& memory = facts_[&node->root()];
    if (is_work) {
      work_.push_back(node);
      memory.writers.push_back(node);
    }
    for (const Tensor* source : node->src) {
      if (source == nullptr) continue;
      ++facts_[source].uses;
      Facts& source_memory = facts_[&source->root()];
      if (!is_work || source == node) continue;  // A cast is its own destination.
      add_once(source_memory.all_readers, node);
      for (const Tensor* each = source; each != nullptr; each = op_of(*each) == Op::kView ? each->src[0] : nullptr)
        add_once(facts_[each].readers, node);
    }
  }
  find_private(graph);
}

// A host that watches a node computes the graph up to it, and may then read its sources too, as llama-imatrix does.
void Dataflow::find_private(const Cgraph& graph) {
  for (const Tensor* node : work_) facts_[node].is_private = node->view_src == nullptr;
  const auto expose = [&](const Tensor* tensor) { facts_[&tensor->root()].is_private = false; };
  for (const Tensor* node : nodes_of(graph)) {
    const int uses = facts_[node].uses;
    const bool is_unread = uses == (std::ranges::count(node->src, node));
    if (is_unread || uses != use_count(graph, *node) || (node->flags & Tensor::kOutput) != 0) expose(node);
  }
  if (graph.node_count == 0) return;
  for (const Tensor* source : nodes_of(graph).back()->src) {
    if (source != nullptr) expose(source);
  }
}

Nodes Dataflow::pending_after(const Tensor& node) const {
  constexpr size_t kReach = 24;
  const auto later = std::span(work_).subspan(position_of(&node) + 1);
  Nodes pending;
  std::ranges::copy_if(later.first(std::min(later.size(), kReach)), std::back_inserter(pending),
                       [&](const Tensor* each) { return !has_run(*each); });
  return pending;
}

bool Dataflow::is_pending(const Tensor& tensor) const {
  const auto found = facts_.find(&tensor);
  return found != facts_.end() && found->second.position >= 0 && !found->second.has_run;
}

const Tensor* Dataflow::next(const Tensor* tensor, Op op) const {
  if (tensor == nullptr) return nullptr;
  const Nodes& readers = readers_of(*tensor);
  return readers.size() == 1 && op_of(*readers[0]) == op ? readers[0] : nullptr;
}

bool Dataflow::follows(const Tensor* node, const Nodes& others, const Nodes& group) const {
  return std::ranges::all_of(others, [&](const Tensor* other) {
    return position_of(other) >= position_of(node) || has_run(*other) || contains(group, other);
  });
}

// A result that cannot move must not land on another such tensor that is still needed.
bool Dataflow::can_write_early(const Tensor* result, const Nodes& group) const {
  const Facts& memory = facts_.at(&result->root());
  if (!follows(result, memory.writers, group) || !follows(result, memory.all_readers, group)) return false;
  if (memory.is_private) return true;
  const auto is_in_the_way = [&](const Tensor* tensor) {
    return tensor != nullptr && tensor != result && !is_private(*tensor) && home_of(*tensor).meets(home_of(*result)) &&
           (result->view_src == nullptr || &tensor->root() != result->view_src);
  };
  int last = 0;
  for (const Tensor* node : group) last = std::max(last, position_of(node));
  for (int position = position_of(group[0]); position <= last; ++position) {
    const Tensor* node = work_[position];
    const auto reads_result = [&](const Tensor* source) { return source != nullptr && &source->root() == result; };
    for (const Tensor* source : node->src) {
      if (!reads_result(source) && is_in_the_way(source)) return false;
    }
    if (position < position_of(result) && is_in_the_way(node)) return false;
  }
  return true;
}

bool Dataflow::can_fuse(const Nodes& group, const Nodes& results) const {
  for (const Tensor* node : group) {
    if (has_run(*node) || position_of(node) < position_of(group[0])) return false;
    for (const Tensor* source : node->src) {
      if (source != nullptr && !follows(node, facts_.at(&source->root()).writers, group)) return false;
    }
    const Facts& memory = facts_.at(&node->root());
    const auto is_member = [&](const Tensor* other) { return contains(group, other); };
    const bool is_unseen =
        memory.is_private && is_member(&node->root()) && std::ranges::all_of(memory.all_readers, is_member);
    if (contains(results, node) ? !can_write_early(node, group) : !is_unseen) return false;
  }
  return true;
}

uint64_t fingerprint_of(const Cgraph& graph) {
  // Four independent lanes keep a multiplier busy.
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
  constexpr size_t kWords = offsetof(Tensor, name) / sizeof(uint64_t);
  std::array<uint64_t, 4> lanes = {1, 2, 3, 4};
  const auto mix = [](uint64_t& lane, uint64_t word) {
    lane = (lane ^ word) * kOdd;
    lane ^= lane >> 32;
  };
  const auto add = [&](const Tensor& tensor) {
    // The first word is half padding.
    std::array<uint64_t, kWords> words;
    std::memcpy(words.data(), &tensor, sizeof(words));
    words[0] = reinterpret_cast<uintptr_t>(&tensor) << 8 ^ static_cast<uint64_t>(tensor.type);
    for (size_t i = 0; i < kWords; ++i) mix(lanes[i % lanes.size()], words[i]);
  };
  const Tensor* previous = nullptr;
  for (const Tensor* node : nodes_of(graph)) {
    add(*node);
    mix(lanes[0], static_cast<uint64_t>(use_count(graph, *node)));
    for (const Tensor* source : node->src) {
      if (source != nullptr && source != previous) add(*source);
    }
    previous = node;
  }
  uint64_t all = 0;
  for (const uint64_t lane : lanes) mix(all, lane);
  return all;
}

}  // namespace kernlet::ggml
