#include <algorithm>
#include <deque>

#include "replay/schedule.h"

namespace lockstep::replay {
namespace {

// A weight's gradient and its copy into a bucket make a chain of two.
constexpr int kLongestChainAside = 2;
// More stages may fall behind at the cost of the memory that they hold.
constexpr size_t kMostBehind = 8;

}  // namespace

// All that waits for a node with a short chain has a shorter one. So the first stream needs the second's
// memory back, but never its results.
std::vector<Stage> assign_streams(const Graph& graph) {
  std::vector<Stage> stages(graph.nodes.size());
  std::vector<int> after_write(graph.buffers.size()), after_read(graph.buffers.size());
  for (size_t i = stages.size(); i-- > 0;) {
    const std::vector<Operand>& operands = graph.nodes[i].operands;
    int chain = 1;
    for (const Operand& use : operands)
      chain = std::max(chain, 1 + (use.written ? after_write : after_read)[use.buffer]);
    for (const Operand& use : operands) {
      after_write[use.buffer] = std::max(after_write[use.buffer], chain);
      if (use.written) after_read[use.buffer] = std::max(after_read[use.buffer], chain);
    }
    stages[i] = {.begin = i, .end = i + 1, .is_aside = chain <= kLongestChainAside};
  }
  std::deque<size_t> behind;
  for (Stage& stage : stages) {
    if (stage.is_aside) behind.push_back(stage.begin);
    for (; behind.size() > (&stage == &stages.back() ? 0 : kMostBehind); behind.pop_front())
      stage.joined.push_back(behind.front());
  }
  return stages;
}

}  // namespace lockstep::replay
