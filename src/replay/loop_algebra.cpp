#include "replay/loop_algebra.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace lockstep::replay {
namespace {

using Code = std::vector<Instruction>;

bool is_constant(const Instruction& instruction, float value) {
  return instruction.op == Op::Constant && instruction.constant == value;
}

// Whether rounding to bfloat16 would leave a value as it is.
bool is_rounded(const Code& code, int value) {
  const Instruction& instruction = code[value];
  const auto& [a, b, c] = instruction.inputs;
  switch (instruction.op) {
    case Op::Load:
      return instruction.access.dtype == DType::BFloat16 || instruction.access.dtype == DType::Bool;
    case Op::Constant:
      return std::bit_cast<uint32_t>(instruction.constant) % 0x10000 == 0;
    case Op::Relu:
      return is_rounded(code, a);
    case Op::ZeroUnlessPositive:
      return is_rounded(code, b);
    default:
      return instruction.op == Op::RoundToBFloat16;
  }
}

// Gives the place of an instruction's value, which is new only if `code` does not have it already.
int append(Code& code, Instruction instruction) {
  auto& [a, b, c] = instruction.inputs;
  if (instruction.op == Op::Multiply && is_constant(code[b], 1)) return a;
  if (instruction.op == Op::RoundToBFloat16 && is_rounded(code, a)) return a;
  if (instruction.op == Op::StoreSum && b < 0 && code[a].op == Op::Multiply)
    instruction.inputs = code[a].inputs;
  if (instruction.op == Op::Store && instruction.access.dtype == DType::BFloat16 &&
      code[a].op == Op::RoundToBFloat16)
    a = code[a].inputs[0];
  for (int i = static_cast<int>(code.size()) - 1; i >= 0; --i) {
    Instruction& earlier = code[i];
    if (earlier.access != instruction.access) continue;
    if (earlier.op == Op::Store && instruction.op == Op::Load) {
      const int stored = earlier.inputs[0];
      return earlier.access.dtype == DType::BFloat16 ? append(code, {Op::RoundToBFloat16, {stored, -1, -1}})
                                                     : stored;
    }
    if (earlier.op == Op::Store && instruction.op == Op::Store) earlier = {};
    if (!is_store(instruction.op) && earlier.op == instruction.op && earlier.inputs == instruction.inputs &&
        std::bit_cast<uint32_t>(earlier.constant) == std::bit_cast<uint32_t>(instruction.constant)) {
      return i;
    }
  }
  code.push_back(std::move(instruction));
  return static_cast<int>(code.size()) - 1;
}

// Leaves out what no store needs.
Code renumbered(Code code) {
  std::vector<bool> needed(code.size());
  for (int i = static_cast<int>(code.size()) - 1; i >= 0; --i) {
    if (is_store(code[i].op)) needed[i] = true;
    for (const int input : code[i].inputs) {
      if (needed[i] && input >= 0) needed[input] = true;
    }
  }
  Code result;
  result.reserve(code.size());
  std::vector<int> places(code.size());
  for (size_t i = 0; i < code.size(); ++i) {
    if (!needed[i]) continue;
    Instruction& instruction = code[i];
    for (int& input : instruction.inputs) input = input < 0 ? -1 : places[input];
    places[i] = append(result, std::move(instruction));
  }
  return result;
}

// The strides that most of the traffic has. A store counts for more, as its line is read and then written.
Dims leading_strides(const Loop& loop) {
  Dims best(loop.sizes.size());
  int64_t most = 0;
  for (const Instruction& candidate : loop.code) {
    if (!candidate.touches_memory()) continue;
    int64_t traffic = 0;
    for (const Instruction& other : loop.code) {
      if (other.access.strides == candidate.access.strides)
        traffic += size_of(other.access.dtype) * (2 + is_store(other.op));
    }
    traffic *= loop.elements(candidate.access);
    if (loop.elements(candidate.access) == loop.points()) traffic *= 1 << 10;
    if (traffic > most) most = traffic, best = candidate.access.strides;
  }
  return best;
}

void order_dimensions(Loop& loop) {
  const Loop before = loop;
  loop.sizes.clear();
  for (Instruction& instruction : loop.code) instruction.access.strides.clear();
  int outer = -1;
  for (const int dim : outermost_first(leading_strides(before))) {
    const int64_t size = before.sizes[dim];
    if (size == 1) continue;
    const bool continues =
        outer >= 0 && std::ranges::all_of(before.code, [&](const Instruction& instruction) {
          const Dims& strides = instruction.access.strides;
          return !instruction.has_strides() || strides[outer] == size * strides[dim];
        });
    if (!continues) loop.sizes.push_back(1);
    loop.sizes.back() *= size;
    for (size_t i = 0; i < loop.code.size(); ++i) {
      if (!loop.code[i].has_strides()) continue;
      loop.code[i].access.strides.resize(loop.sizes.size());
      loop.code[i].access.strides.back() = before.code[i].access.strides[dim];
    }
    outer = dim;
  }
  if (!loop.sizes.empty()) return;
  loop.sizes = {1};
  for (Instruction& instruction : loop.code) instruction.access.strides.assign(instruction.has_strides(), 1);
}

}  // namespace

Loop simplified(Loop loop) {
  loop.code = renumbered(std::move(loop.code));
  order_dimensions(loop);
  loop.code = renumbered(renumbered(std::move(loop.code)));
  return loop;
}

Loop recipe_for(const Loop& loop, int buffer) {
  return simplified(
      with_stores(loop, [&](const Instruction& store) { return store.access.buffer == buffer; }));
}

double arithmetic_of(const Loop& loop) {
  double cycles = 0;
  for (const Instruction& instruction : loop.code) cycles += compute::cost_of(instruction.op);
  return cycles;
}

// They are if, with the step from one to the other as one more dimension, they make an access that does not
// overlap itself.
bool are_disjoint(const Dims& sizes, const Access& a, const Access& b) {
  Loop both{sizes};
  both.sizes.push_back(2);
  Access access = a;
  access.strides.push_back(std::abs(a.offset - b.offset));
  return a.strides == b.strides && a.offset != b.offset && !both.overlaps_itself(access);
}

std::optional<Loop> joined(const Loop& first, const Access& in_first, const Loop& second,
                           const Access& in_second) {
  const auto placement = Placement::of({second.sizes, in_second.strides, in_second.offset},
                                       {first.sizes, in_first.strides, in_first.offset});
  if (!placement) return std::nullopt;
  Loop loop{.code = first.code};
  for (Instruction instruction : second.code) {
    for (int& input : instruction.inputs) input += input < 0 ? 0 : static_cast<int>(first.code.size());
    loop.code.push_back(std::move(instruction));
  }
  std::vector<Dims> factors;
  for (size_t dim = 0; dim < second.sizes.size(); ++dim) {
    factors.push_back(factors_of(placement->axes(dim, in_first.strides)));
    loop.sizes.insert(loop.sizes.end(), factors[dim].begin(), factors[dim].end());
  }
  for (size_t i = 0; i < loop.code.size(); ++i) {
    if (!loop.code[i].has_strides()) continue;
    Access& access = loop.code[i].access;
    const Dims before = std::exchange(access.strides, {});
    if (i < first.code.size()) access.offset += placement->offset(before);
    for (size_t dim = 0; dim < factors.size(); ++dim) {
      const Axes axes =
          i < first.code.size() ? placement->axes(dim, before) : Axes{{second.sizes[dim], before[dim]}};
      std::ranges::copy(strides_of(axes, factors[dim]), std::back_inserter(access.strides));
    }
  }
  return loop;
}

}  // namespace lockstep::replay
