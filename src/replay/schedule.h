#pragma once

#include "replay/graph.h"

namespace lockstep::replay {

/// Consecutive nodes that run together, a slice at a time. Each one's axis is cut into `parts` equal parts,
/// of which a slice has `step`.
struct Stage {
  size_t begin = 0, end = 0;
  int64_t parts = 1, step = 1;
  /// The adopted buffers that are needed no longer.
  std::vector<int> released;
};

/// A graph that is ready to run.
struct Schedule {
  Graph graph;
  std::vector<Stage> stages;
  /// For each temporary, in bytes.
  std::vector<size_t> offsets;
  size_t arena_bytes = 0;
  std::vector<int> outputs;
};

/// Plans the loops and reorders the nodes into stages, so that what one kernel writes is in the cache when
/// the next reads it. A temporary that only one stage uses shrinks to a slice.
std::vector<Stage> cut_into_stages(Graph& graph);

/// Also gives each temporary a place in the arena, shared with others whose lives do not overlap.
Schedule schedule(Graph graph);

}  // namespace lockstep::replay
