#include <algorithm>
#include <ranges>

#include "replay/loop_algebra.h"
#include "replay/passes/passes.h"

namespace lockstep::replay {

void remove_dead_work(Graph& graph) {
  std::vector<bool> read_later(graph.buffers.size());
  const auto is_needed = [&](int buffer) { return read_later[buffer] || !graph.is_temporary(buffer); };
  for (Node& node : graph.nodes | std::views::reverse) {
    const auto results = std::ranges::count(node.operands, true, &Operand::written);
    const auto needed = std::ranges::count_if(
        node.operands, [&](const Operand& operand) { return operand.written && is_needed(operand.buffer); });
    // An operation with no results is a check, which may throw.
    if (needed == 0 && results > 0) node = {};
    if (node.is_loop() && needed < results)
      node.set_loop(
          with_stores(node.loop, [&](const Instruction& store) { return is_needed(store.access.buffer); }));
    for (const Operand& operand : node.operands) {
      if (!operand.written || node.foreign) read_later[operand.buffer] = true;
    }
  }
  std::erase_if(graph.nodes, [](const Node& node) { return node.operands.empty() && !node.foreign; });
}

}  // namespace lockstep::replay
