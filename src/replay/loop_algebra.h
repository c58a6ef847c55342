#pragma once

// Rewritings of loops that keep what they compute, to the bit: a value that is computed twice must compare
// equal to itself. Only the order of a reduction's terms may change.

#include "replay/graph.h"
#include "replay/indexing.h"

namespace lockstep::replay {

/// With nothing computed twice or for nothing, no load of what it has stored, and the fewest dimensions, in
/// the order of memory.
Loop simplified(Loop loop);

/// `first` and then `second` as one loop, over the points of `second`, not yet simplified. At each of them,
/// `first` runs at the point where its access `in_first` reaches the element that `in_second` does. Nothing
/// if that cannot be put in strides.
std::optional<Loop> joined(const Loop& first, const Access& in_first, const Loop& second,
                           const Access& in_second);

/// Whether two accesses of a loop to one buffer are seen to reach no element in common.
bool are_disjoint(const Dims& sizes, const Access& a, const Access& b);

/// A loop with only those stores for which `keep` holds, not yet simplified.
template <class Condition>
Loop with_stores(Loop loop, const Condition& keep) {
  for (Instruction& instruction : loop.code) {
    if (is_store(instruction.op) && !keep(instruction)) instruction = {};
  }
  return loop;
}

/// The part of a loop that computes one buffer.
Loop recipe_for(const Loop& loop, int buffer);
/// Roughly the cycles that a loop's arithmetic takes for 16 points.
double arithmetic_of(const Loop& loop);

}  // namespace lockstep::replay
