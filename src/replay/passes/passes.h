#pragma once

#include "replay/graph.h"

namespace lockstep::replay {

/// Drops the nodes and stores whose results nothing needs.
void remove_dead_work(Graph& graph);

/// Drops a copy by having its source made where it is going, as a gradient in its bucket, or by having the
/// readers of the copy read the source.
void forward_copies(Graph& graph);

/// Joins loops that go over the same elements, so that those pass through the cache once.
void fuse_loops(Graph& graph);

/// Has a loop compute a value again where that costs less than to store and load it, and costs at most
/// `most_cycles` for 16 elements.
void recompute_values(Graph& graph, double most_cycles);

/// Has a large activation that backward needs computed again just before, if that is cheap and its inputs are
/// kept anyway, as with a batch norm and a ReLU. This saves memory, and the time to write it.
void rematerialize(Graph& graph);

inline void optimize(Graph& graph) {
  remove_dead_work(graph);
  forward_copies(graph);
  // Casts, fills and the like go first, or fusing would have them stored.
  recompute_values(graph, 1.5);
  remove_dead_work(graph);
  for (int round = 0; round < 2; ++round) {
    fuse_loops(graph);
    remove_dead_work(graph);
    recompute_values(graph, 20);
    remove_dead_work(graph);
  }
  forward_copies(graph);
  if (!graph.on_gpu) rematerialize(graph);
  remove_dead_work(graph);
}

}  // namespace lockstep::replay
