#include "replay/graph.h"

#include <algorithm>

#include "replay/loop_algebra.h"

namespace lockstep::replay {

bool Node::writes(int buffer) const {
  return std::ranges::any_of(
      operands, [&](const Operand& operand) { return operand.written && operand.buffer == buffer; });
}

bool Node::conflicts_with(const Node& other) const {
  for (const Operand& mine : operands) {
    for (const Operand& theirs : other.operands) {
      if (mine.buffer == theirs.buffer && (mine.written || theirs.written)) return true;
    }
  }
  return false;
}

void Node::redirect(int buffer, Place place) {
  const auto move = [&](auto& use) {
    if (use.buffer == buffer) use.buffer = place.buffer, use.offset += place.offset;
  };
  std::ranges::for_each(operands, move);
  for (Instruction& instruction : loop.code) move(instruction.access);
}

void Node::set_loop(Loop code) {
  loop = simplified(std::move(code));
  units = loop.sizes[0];
  operands.clear();
  for (const Instruction& instruction : loop.code) {
    if (!instruction.touches_memory()) continue;
    const Access& access = instruction.access;
    const bool has_axis = loop.has_axis(instruction);
    operands.push_back(
        {.buffer = access.buffer,
         .offset = access.offset,
         .written = is_store(instruction.op),
         .unit_stride = has_axis ? access.strides[0] : 0,
         .extent = loop.unit_extent(access) + (has_axis ? 0 : (units - 1) * access.strides[0])});
  }
}

int Graph::add_temporary(DType dtype, int64_t size) {
  buffers.push_back({{dtype, size}});
  return static_cast<int>(buffers.size()) - 1;
}

std::vector<std::vector<int>> Graph::users() const {
  std::vector<std::vector<int>> result(buffers.size());
  for (int i = 0; i < std::ssize(nodes); ++i) {
    for (const Operand& operand : nodes[i].operands) {
      if (std::vector<int>& list = result[operand.buffer]; list.empty() || list.back() != i)
        list.push_back(i);
    }
  }
  return result;
}

}  // namespace lockstep::replay
