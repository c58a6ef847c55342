#pragma once

#include "replay/graph.h"

namespace lockstep::replay {

/// Consecutive nodes that run together, a slice at a time. Each one's axis is cut into `parts` equal parts,
/// of which a slice has `step`.
struct Stage {
  size_t begin = 0, end = 0;
  int64_t parts = 1, step = 1;
  /// Among how many threads the parts are divided. If it is 1, each kernel divides each slice.
  int threads = 1;
  /// Whether they wait for each other after each node of their first slices, as one reads the first unit.
  bool starts_in_step = false;
  /// Whether it runs on a GPU's second stream, after all earlier stages.
  bool is_aside = false;
  /// The stages on that stream which the first waits for at the end of this one.
  std::vector<size_t> joined;
  /// The adopted buffers that are needed no longer.
  std::vector<int> released;
  /// The buffer in whose equal parts its threads have their scratch and slices, or -1.
  int room = -1;

  const compute::Kernel& kernel_of(const Node& node) const {
    return threads > 1 ? *node.kernels.alone : *node.kernels.together;
  }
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

/// Reorders the nodes into stages, so that what one kernel writes is in the cache when
/// the next reads it. A temporary that only one stage uses shrinks to a slice.
std::vector<Stage> cut_into_stages(Graph& graph);

/// Makes each node a stage, and sets aside those that nothing much waits for, such as a weight's gradient.
std::vector<Stage> assign_streams(const Graph& graph);

/// For a graph whose loops have their kernels. Also gives each temporary a place in the arena, shared with
/// others whose lives do not overlap.
Schedule schedule(Graph graph);

}  // namespace lockstep::replay
