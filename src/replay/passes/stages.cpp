#include <algorithm>
#include <deque>
#include <numeric>

#include "replay/schedule.h"
#include "support/arithmetic.h"

namespace lockstep::replay {
namespace {

// What one kernel's slice should touch, for each thread, to leave room in a second-level cache of 1 MiB.
constexpr double kSliceBytes = 384 << 10;
// A kernel that needs slices of more than this many times that does not join a stage that has smaller ones.
constexpr double kMostOversize = 6;
// A smaller buffer stays in the cache anyway.
constexpr int64_t kLargeBytes = 512 << 10;
// How many nodes in a row may be put off while looking for one that joins.
constexpr size_t kMostPutOff = 8;
// Threads divide a stage only if the busiest has at most this many times the average share, and if each one's
// own sums are at most this share of what it goes through.
constexpr double kMostImbalance = 1.15, kMostSums = 0.5;

class StageBuilder {
 public:
  StageBuilder(const Graph& graph, int first) : graph_(graph), members_{first}, cut_(cut_for(members_)) {}

  // The last of them must gain from it. Any other is what that one needs first.
  bool try_to_add(const std::vector<int>& nodes) {
    std::vector<int> members = members_;
    for (const int node : nodes) {
      if (!std::ranges::all_of(members, [&](int member) { return can_follow(member, node); })) return false;
      members.push_back(node);
    }
    if (std::ranges::none_of(members_, [&](int member) { return gains_from(member, nodes.back()); }))
      return false;
    const Cut cut = cut_for(members);
    const bool coarser = members_.size() > 1 && cut.share() > cut_.share();
    if (cut.step >= cut.parts || (coarser && cut.slice_bytes > kMostOversize * kSliceBytes)) return false;
    members_ = std::move(members), cut_ = cut;
    return true;
  }

  bool gains_from(int earlier, int later) const {
    return any_shared(earlier, later, [&](const Operand& /*theirs*/, const Operand& mine, bool in_step) {
      return in_step && graph_.buffers[mine.buffer].bytes() >= kLargeBytes;
    });
  }

  const std::vector<int>& members() const { return members_; }
  Stage stage(size_t begin) const {
    if (members_.size() == 1) return {begin, begin + 1};
    const auto reads_from_a_member = [&](int later) {
      return std::ranges::any_of(members_, [&](int earlier) {
        return earlier != later &&
               any_shared(earlier, later, [](const Operand& theirs, const Operand&, bool in_step) {
                 return theirs.written && !in_step;
               });
      });
    };
    return {begin,        begin + members_.size(),
            cut_.parts,   cut_.step,
            cut_.threads, cut_.threads > 1 && std::ranges::any_of(members_, reads_from_a_member)};
  }

 private:
  struct Cut {
    int64_t parts = 0, step = 1;
    int threads = 1;
    /// For each of the graph's threads.
    double slice_bytes = 0;

    /// Of the axis, what is under way at once.
    double share() const { return static_cast<double>(step * threads) / static_cast<double>(parts); }
  };

  // Whether `holds` for some two operands in one buffer, given also whether they go through it in step.
  template <class Condition>
  bool any_shared(int earlier, int later, const Condition& holds) const {
    const Node &first = graph_.nodes[earlier], &second = graph_.nodes[later];
    for (const Operand& theirs : first.operands) {
      for (const Operand& mine : second.operands) {
        if (mine.buffer == theirs.buffer &&
            holds(theirs, mine, is_aligned(graph_, first, theirs) && is_aligned(graph_, second, mine)))
          return true;
      }
    }
    return false;
  }

  bool can_follow(int earlier, int later) const {
    const Node &first = graph_.nodes[earlier], &second = graph_.nodes[later];
    return !first.foreign && !second.foreign &&
           !any_shared(earlier, later, [&](const Operand& theirs, const Operand& mine, bool in_step) {
             // As batch norm's statistics do. The first slice has made it.
             const bool reads_first_unit = second.is_loop() && !mine.written && mine.unit_stride == 0 &&
                                           is_aligned(graph_, first, theirs) &&
                                           mine.offset + mine.extent <= theirs.unit_stride;
             return (mine.written || theirs.written) && !in_step && !reads_first_unit;
           });
  }

  Cut cut_for(const std::vector<int>& members) const {
    int64_t parts = 0;
    for (const int member : members) parts = std::gcd(parts, graph_.nodes[member].units);
    Cut cut{.parts = parts, .threads = can_divide(members, parts) ? graph_.threads : 1};
    double bytes = 1;
    for (const int member : members) {
      const Node& node = graph_.nodes[member];
      if (node.foreign) continue;
      cut.step = std::max(cut.step, grain_of(Stage{.threads = cut.threads}.kernel_of(node), node, parts));
      bytes = std::max(bytes, bytes_along_axis(node) * cut.threads / graph_.threads);
    }
    cut.step = std::max(cut.step, static_cast<int64_t>(kSliceBytes / bytes * parts));
    // Equal slices, none smaller than that, and in whole vectors where the parts are small.
    const int64_t each = divide_up<int64_t>(parts, cut.threads);
    cut.step = divide_up(each, std::max<int64_t>(1, each / cut.step));
    if (cut.step > 256) cut.step = round_up(cut.step, 16);
    cut.slice_bytes = bytes * cut.step / parts;
    return cut;
  }

  bool can_divide(const std::vector<int>& members, int64_t parts) const {
    const int64_t each = divide_up<int64_t>(parts, graph_.threads);
    if (parts < graph_.threads || each * graph_.threads > kMostImbalance * parts) return false;
    double sums = 0, traffic = 0;
    for (const int member : members) {
      const Node& node = graph_.nodes[member];
      const auto is_maximum = [&](const Instruction& instruction) {
        return instruction.op == Op::StoreMax && !node.loop.has_axis(instruction);
      };
      if (!node.kernels.alone || grain_of(*node.kernels.alone, node, parts) > 2 * each ||
          std::ranges::any_of(node.loop.code, is_maximum))
        return false;
      for (const Operand& operand : node.operands) {
        if (operand.is_sum() && graph_.buffers[operand.buffer].dtype != DType::Float32) return false;
        if (operand.is_sum()) sums += operand.extent * sizeof(float);
      }
      traffic += bytes_along_axis(node) / graph_.threads;
    }
    return sums <= kMostSums * traffic;
  }

  static int64_t grain_of(const compute::Kernel& kernel, const Node& node, int64_t parts) {
    return divide_up(kernel.grain(), node.units / parts);
  }

  double bytes_along_axis(const Node& node) const {
    double bytes = 0;
    for (const Operand& operand : node.operands)
      bytes += std::min(operand.unit_stride, operand.extent) * node.units *
               size_of(graph_.buffers[operand.buffer].dtype);
    return bytes;
  }

  const Graph& graph_;
  std::vector<int> members_;
  Cut cut_;
};

void shrink_local_buffers(Graph& graph, const std::vector<Stage>& stages) {
  const std::vector<std::vector<int>> users = graph.users();
  for (const Stage& stage : stages) {
    for (size_t i = stage.begin; i < stage.end && stage.parts > 1; ++i) {
      for (const Operand& operand : graph.nodes[i].operands) {
        Block& block = graph.buffers[operand.buffer];
        const auto stays_in_its_slice = [&](size_t user) {
          const Node& node = graph.nodes[user];
          return user >= stage.begin && user < stage.end &&
                 std::ranges::all_of(
                     node.operands,
                     [&](const Operand& use) {
                       return use.buffer != operand.buffer || is_aligned(graph, node, use);
                     });
        };
        if (block.one_slice || !graph.is_temporary(operand.buffer) ||
            !std::ranges::all_of(users[operand.buffer], stays_in_its_slice))
          continue;
        block.one_slice = true;
        block.size = block.size / stage.parts * stage.step;
      }
    }
  }
}

}  // namespace

std::vector<Stage> cut_into_stages(Graph& graph) {
  const auto conflicts = [&](int node, const std::vector<int>& others) {
    return std::ranges::any_of(
        others, [&](int other) { return graph.nodes[node].conflicts_with(graph.nodes[other]); });
  };
  const auto largest_of = [&](int node) {
    int64_t bytes = 0;
    for (const Operand& operand : graph.nodes[node].operands)
      bytes = std::max(bytes, graph.buffers[operand.buffer].bytes());
    return bytes;
  };
  std::deque<int> waiting(graph.nodes.size());
  std::iota(waiting.begin(), waiting.end(), 0);
  std::vector<int> order;
  std::vector<Stage> stages;
  while (!waiting.empty()) {
    StageBuilder builder(graph, waiting.front());
    const int64_t leading_bytes = largest_of(waiting.front());
    const bool can_lead = leading_bytes >= kLargeBytes;
    const auto is_small = [&](int node) {
      return largest_of(node) < std::max(kLargeBytes, leading_bytes / 16);
    };
    waiting.pop_front();
    // A node that is in the way goes before the stage if it is small and can, and else after it.
    std::vector<int> put_off;
    for (size_t failures = 0; can_lead && !waiting.empty() && failures < kMostPutOff; waiting.pop_front()) {
      const int next = waiting.front();
      const bool is_free = !conflicts(next, put_off);
      const bool feeds_another =
          waiting.size() > 1 && builder.gains_from(next, waiting[1]) && !conflicts(waiting[1], put_off);
      if (is_free && builder.try_to_add({next})) {
        failures = 0;
      } else if (is_free && feeds_another && builder.try_to_add({next, waiting[1]})) {
        failures = 0;
        waiting.pop_front();
      } else if (is_free && is_small(next) && !conflicts(next, builder.members())) {
        stages.push_back({order.size(), order.size() + 1});
        order.push_back(next);
      } else {
        put_off.push_back(next);
        ++failures;
      }
    }
    waiting.insert(waiting.begin(), put_off.begin(), put_off.end());
    stages.push_back(builder.stage(order.size()));
    order.insert(order.end(), builder.members().begin(), builder.members().end());
  }
  std::vector<Node> nodes;
  nodes.reserve(order.size());
  for (const int index : order) nodes.push_back(std::move(graph.nodes[index]));
  graph.nodes = std::move(nodes);
  shrink_local_buffers(graph, stages);
  return stages;
}

}  // namespace lockstep::replay
