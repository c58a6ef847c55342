#include <algorithm>
#include <functional>

#include "replay/loop_algebra.h"
#include "replay/passes/passes.h"

namespace lockstep::replay {
namespace {

// Loops that are further apart stay so: their data has left the cache, and the search must stay linear.
constexpr int kFarthest = 48;
// Prefetchers follow only so many streams.
constexpr size_t kMostOperands = 20;

bool is_one_to_one(const Loop& loop, const Instruction& instruction) {
  return instruction.touches_memory() && !is_reduction(instruction.op) &&
         loop.elements(instruction.access) == loop.points();
}

// Whether what one part writes and the other uses is always the same element at the same point.
bool is_safe(const Loop& both, size_t split) {
  for (size_t i = 0; i < split; ++i) {
    for (size_t j = split; j < both.code.size(); ++j) {
      const Instruction &a = both.code[i], &b = both.code[j];
      if (a.access.buffer != b.access.buffer || !(is_store(a.op) || is_store(b.op))) continue;
      if (are_disjoint(both.sizes, a.access, b.access)) continue;
      if (a.access != b.access || !is_one_to_one(both, a) || !is_one_to_one(both, b)) return false;
    }
  }
  return true;
}

// A GPU lays out its threads for one set of reduced dimensions.
bool reduces_one_way(const Loop& loop) {
  const Access* first = nullptr;
  for (const Instruction& instruction : loop.code) {
    if (!is_reduction(instruction.op)) continue;
    if (first == nullptr) first = &instruction.access;
    if (!std::ranges::equal(first->strides, instruction.access.strides, {}, std::logical_not(),
                            std::logical_not()))
      return false;
  }
  return true;
}

std::optional<Node> fused(const Node& first, const Node& second, bool on_gpu) {
  if (!first.is_loop() || first.loop.points() != second.loop.points()) return std::nullopt;
  for (const Instruction& a : first.loop.code) {
    for (const Instruction& b : second.loop.code) {
      if (a.access.buffer != b.access.buffer || !is_one_to_one(first.loop, a) ||
          !is_one_to_one(second.loop, b))
        continue;
      if (second.loop.overlaps_itself(b.access)) continue;
      const std::optional<Loop> both = joined(first.loop, a.access, second.loop, b.access);
      if (!both || !is_safe(*both, first.loop.code.size()) || (on_gpu && !reduces_one_way(*both))) continue;
      Node node{.label =
                    first.label.ends_with(second.label) ? first.label : first.label + ' ' + second.label};
      node.set_loop(*both);
      if (node.loop.code.size() <= compute::kMostInstructions && node.operands.size() <= kMostOperands)
        return node;
    }
  }
  return std::nullopt;
}

// Joins a loop to the nearest earlier one that will have it, and gives their place.
std::optional<int> fuse_with_earlier(Graph& graph, int second) {
  std::vector<Node>& nodes = graph.nodes;
  bool can_rise = true;
  for (int first = second - 1, passed = 0; first >= 0 && passed < kFarthest && second - first < 8 * kFarthest;
       --first) {
    if (nodes[first].operands.empty()) continue;
    if (std::optional<Node> both = fused(nodes[first], nodes[second], graph.on_gpu)) {
      const auto blocks = [&](const Node& between) { return between.conflicts_with(nodes[first]); };
      if (can_rise || std::none_of(nodes.begin() + first + 1, nodes.begin() + second, blocks)) {
        const int place = can_rise ? first : second;
        nodes[first] = nodes[second] = {};
        nodes[place] = *std::move(both);
        return place;
      }
    }
    can_rise = can_rise && !nodes[first].conflicts_with(nodes[second]);
    ++passed;
  }
  return std::nullopt;
}

}  // namespace

void fuse_loops(Graph& graph) {
  for (int i = 0; i < std::ssize(graph.nodes); ++i) {
    std::optional<int> place = i;
    while (place && graph.nodes[*place].is_loop()) place = fuse_with_earlier(graph, *place);
  }
}

}  // namespace lockstep::replay
