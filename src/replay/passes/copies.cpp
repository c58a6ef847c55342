#include <algorithm>
#include <utility>

#include "replay/passes/passes.h"

namespace lockstep::replay {
namespace {

bool is_plain_copy(const Node& node) {
  const std::vector<Instruction>& code = node.loop.code;
  return code.size() == 2 && code[0].op == Op::Load && code[1].op == Op::Store &&
         code[0].access.dtype == code[1].access.dtype && code[0].access.buffer != code[1].access.buffer &&
         code[0].access.strides == Dims{1} && code[1].access.strides == Dims{1};
}

class CopyForwarder {
 public:
  explicit CopyForwarder(Graph& graph) : graph_(graph), users_(graph.users()) {}

  void try_to_drop(int copy) {
    const Operand from = graph_.nodes[copy].operands[0], to = graph_.nodes[copy].operands[1];
    const int64_t count = graph_.nodes[copy].units;
    const auto is_written_later = [&](int buffer) {
      return std::ranges::any_of(users_[buffer],
                                 [&](int user) { return user > copy && graph_.nodes[user].writes(buffer); });
    };
    const auto can_move = [&](int buffer) {
      return graph_.is_temporary(buffer) && !graph_.buffers[buffer].adopted &&
             graph_.buffers[buffer].size == count;
    };
    const bool stay_equal = !is_written_later(from.buffer) && !is_written_later(to.buffer);
    const int made = users_[from.buffer].front();
    const bool is_free_meanwhile =
        std::ranges::none_of(users_[to.buffer], [&](int user) { return user >= made && user < copy; });
    if (can_move(to.buffer) && stay_equal && users_[to.buffer].front() == copy) {
      move(to.buffer, from, copy);
    } else if (can_move(from.buffer) && is_free_meanwhile &&
               (stay_equal || users_[from.buffer].back() == copy)) {
      move(from.buffer, to, copy);
    }
  }

 private:
  void move(int buffer, const Operand& place, int copy) {
    graph_.nodes[copy] = {};
    std::vector<int>& all = users_[place.buffer];
    for (const int user : std::exchange(users_[buffer], {})) {
      graph_.nodes[user].redirect(buffer, {place.buffer, place.offset});
      all.insert(std::ranges::upper_bound(all, user), user);
    }
    std::erase(all, copy);
  }

  Graph& graph_;
  std::vector<std::vector<int>> users_;
};

}  // namespace

void forward_copies(Graph& graph) {
  CopyForwarder forwarder(graph);
  for (int i = 0; i < std::ssize(graph.nodes); ++i) {
    if (is_plain_copy(graph.nodes[i])) forwarder.try_to_drop(i);
  }
}

}  // namespace lockstep::replay
