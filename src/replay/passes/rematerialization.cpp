#include <algorithm>
#include <map>
#include <ranges>

#include "replay/loop_algebra.h"
#include "replay/passes/passes.h"

namespace lockstep::replay {
namespace {

// After this much other traffic, a buffer has left every cache.
constexpr int64_t kForgottenAfterBytes = 32 << 20;
// A smaller buffer saves too little to pay for another loop.
constexpr int64_t kSmallestBytes = 256 << 10;
// In cycles for 16 elements: less than the write, and the read for ownership, that it saves.
constexpr double kMostCycles = 8;

class Rematerializer {
 public:
  explicit Rematerializer(Graph& graph) : graph_(graph), users_(graph.users()) {
    int64_t bytes = 0;
    for (const Node& node : graph.nodes) {
      for (const Operand& operand : node.operands) bytes += graph.buffers[operand.buffer].bytes();
      traffic_.push_back(bytes);
    }
  }

  void consider(int writer, int buffer) {
    const Block block = graph_.buffers[buffer];
    std::vector<int>& users = users_[buffer];
    const auto gap = std::ranges::adjacent_find(
        users, [&](int a, int b) { return traffic_[b - 1] - traffic_[a] > kForgottenAfterBytes; });
    if (!graph_.is_temporary(buffer) || block.bytes() < kSmallestBytes || gap == users.end()) return;
    const int reader = *std::next(gap);
    Loop recipe = recipe_for(graph_.nodes[writer].loop, buffer);
    if (recipe.points() != block.size || arithmetic_of(recipe) > kMostCycles ||
        !is_only_writer(writer, buffer))
      return;
    int64_t bytes_read = 0;
    for (const Instruction& load : recipe.code) {
      if (load.op != Op::Load) continue;
      const std::vector<int>& others = users_[load.access.buffer];
      const int64_t bytes = recipe.elements(load.access) * size_of(load.access.dtype);
      const auto changes_it = [&](int other) {
        return other >= writer && graph_.nodes[other].writes(load.access.buffer);
      };
      if (std::ranges::any_of(others, changes_it) || (bytes >= kSmallestBytes && others.back() < reader))
        return;
      bytes_read += bytes;
    }
    if (bytes_read >= 2 * block.bytes()) return;

    const int again = graph_.add_temporary(block.dtype, block.size);
    for (auto user = std::next(gap); user != users.end(); ++user)
      graph_.nodes[*user].redirect(buffer, {again, 0});
    users.erase(std::next(gap), users.end());
    users_.emplace_back();
    Node node{.label = graph_.nodes[writer].label + " again"};
    node.set_loop(std::move(recipe));
    node.redirect(buffer, {again, 0});
    new_nodes_.emplace(reader, std::move(node));
  }

  void insert_new_nodes() {
    for (auto& [place, node] : new_nodes_ | std::views::reverse)
      graph_.nodes.insert(graph_.nodes.begin() + place, std::move(node));
  }

 private:
  bool is_only_writer(int writer, int buffer) const {
    return std::ranges::all_of(
        users_[buffer], [&](int user) { return user == writer || !graph_.nodes[user].writes(buffer); });
  }

  Graph& graph_;
  std::vector<std::vector<int>> users_;
  std::vector<int64_t> traffic_;
  std::multimap<int, Node> new_nodes_;
};

}  // namespace

void rematerialize(Graph& graph) {
  Rematerializer pass(graph);
  const int known = static_cast<int>(graph.buffers.size());
  for (int i = 0; i < std::ssize(graph.nodes); ++i) {
    const std::vector<Instruction> code = graph.nodes[i].loop.code;
    // A loop that reads what is computed again would have to follow that.
    if (std::ranges::any_of(
            code, [&](const Instruction& instruction) { return instruction.access.buffer >= known; }))
      continue;
    for (const Instruction& instruction : code) {
      if (instruction.op == Op::Store) pass.consider(i, instruction.access.buffer);
    }
  }
  pass.insert_new_nodes();
}

}  // namespace lockstep::replay
