// Costs are in cycles for 16 elements. They need only rank a stream through memory against a few
// instructions.

#include <algorithm>
#include <functional>

#include "replay/loop_algebra.h"
#include "replay/passes/passes.h"

namespace lockstep::replay {
namespace {

// A smaller buffer is likely to be in the second-level cache still.
constexpr int64_t kCachedBytes = 256 << 10;
constexpr double kTurnCycles = 100;

double cost_of(const Graph& graph, const Loop& loop) {
  double cycles = arithmetic_of(loop) * loop.points();
  // A loop goes through its last two dimensions at a time, at a fixed cost for each turn.
  if (loop.sizes.size() > 2)
    cycles += kTurnCycles * 16 * loop.points() / (loop.sizes.back() * loop.sizes.rbegin()[1]);
  for (const Instruction& instruction : loop.code) {
    if (!instruction.touches_memory()) continue;
    const Access& access = instruction.access;
    const double per_byte = graph.buffers[access.buffer].bytes() > kCachedBytes ? 1 : 0.4;
    cycles += per_byte * size_of(access.dtype) * loop.elements(access) * (is_store(instruction.op) ? 1.5 : 1);
    const int64_t stride = access.strides.back();
    // A transposed access goes an element at a time, and a conversion is an instruction.
    if (loop.sizes.size() > 1 && stride > 1) cycles += 4.0 * loop.elements(access);
    if (access.dtype != DType::Float32) cycles += loop.elements(access);
  }
  return cycles;
}

class Recomputer {
 public:
  Recomputer(Graph& graph, double most_cycles)
      : graph_(graph), users_(graph.users()), most_cycles_(most_cycles) {}

  void consider(int writer, const Access& store) {
    const auto is_other_loop = [&](int user) { return user != writer && graph_.nodes[user].is_loop(); };
    if (std::ranges::none_of(users_[store.buffer], is_other_loop)) return;
    const Loop& producer = graph_.nodes[writer].loop;
    const auto is_it = [&](const Instruction& instruction) {
      return instruction.access.buffer == store.buffer;
    };
    const Loop recipe = recipe_for(producer, store.buffer);
    const double arithmetic = arithmetic_of(recipe);
    if (std::ranges::count_if(producer.code, is_it) != 1 || arithmetic > most_cycles_) return;

    struct Choice {
      int reader;
      Loop loop;
      double gain;
    };
    std::vector<Choice> choices;
    bool all_can = graph_.is_temporary(store.buffer);
    double total = 0;
    for (const int user : users_[store.buffer]) {
      const Node& node = graph_.nodes[user];
      if (user == writer) continue;
      if (user < writer || node.writes(store.buffer)) return;
      std::optional<Loop> loop;
      if (node.is_loop() && has_inputs_still(recipe, writer, user))
        loop = inlined(recipe, store.buffer, node.loop);
      all_can = all_can && loop;
      if (!loop) continue;
      const double gain = cost_of(graph_, node.loop) - cost_of(graph_, *loop);
      choices.push_back({user, *std::move(loop), gain});
      total += gain;
    }
    if (all_can && total <= 0) {
      // Without the store, the producer may not need its inputs, but they are probably in the cache.
      const Loop rest = simplified(with_stores(producer, std::not_fn(is_it)));
      total += std::min(cost_of(graph_, producer) - cost_of(graph_, rest),
                        (arithmetic + 1.5 * size_of(store.dtype)) * producer.points());
    }
    for (Choice& choice : choices) {
      if (!(all_can && total > 0) && choice.gain <= 0) continue;
      Node& node = graph_.nodes[choice.reader];
      node.set_loop(std::move(choice.loop));
      std::erase(users_[store.buffer], choice.reader);
      for (const Operand& operand : node.operands) {
        std::vector<int>& users = users_[operand.buffer];
        if (!std::ranges::binary_search(users, choice.reader))
          users.insert(std::ranges::upper_bound(users, choice.reader), choice.reader);
      }
    }
  }

 private:
  bool has_inputs_still(const Loop& recipe, int writer, int reader) const {
    return std::ranges::none_of(recipe.code, [&](const Instruction& load) {
      return load.op == Op::Load && std::ranges::any_of(users_[load.access.buffer], [&](int user) {
               return user >= writer && user <= reader && graph_.nodes[user].writes(load.access.buffer);
             });
    });
  }

  // The recipe's store goes before each load, which simplifying then replaces by the stored value.
  static std::optional<Loop> inlined(const Loop& recipe, int buffer, Loop reader) {
    const auto is_it = [&](const Instruction& instruction) { return instruction.access.buffer == buffer; };
    const Access& store = std::ranges::find_if(recipe.code, is_it)->access;
    for (auto load = std::ranges::find_if(reader.code, is_it); load != reader.code.end();
         load = std::ranges::find_if(reader.code, is_it)) {
      const std::optional<Loop> both = joined(recipe, store, reader, load->access);
      if (!both) return std::nullopt;
      reader = simplified(with_stores(simplified(*both), std::not_fn(is_it)));
      if (reader.code.size() > compute::kMostInstructions) return std::nullopt;
    }
    return reader;
  }

  Graph& graph_;
  std::vector<std::vector<int>> users_;
  double most_cycles_;
};

}  // namespace

void recompute_values(Graph& graph, double most_cycles) {
  Recomputer recomputer(graph, most_cycles);
  for (int i = 0; i < std::ssize(graph.nodes); ++i) {
    for (const Instruction& instruction : graph.nodes[i].loop.code) {
      if (instruction.op == Op::Store) recomputer.consider(i, instruction.access);
    }
  }
}

}  // namespace lockstep::replay
