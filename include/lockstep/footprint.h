#pragma once

#include <vector>

#include "lockstep/parts.h"
#include "lockstep/pipeline.h"

namespace lockstep {

/// A way to train a model that has parts, each of which is a unit.
struct Layout {
  int ranks = 1;
  MeshShape shape;
  PipelineOptions pipeline;
  bool shard_optimizer = true;
  /// Whether the shards of a replica are on one host.
  bool shards_share_a_host = true;
  /// The optimizer's for each weight: 2 for Adam.
  int moments = 2;
};

/// What a rank is expected to need, in bytes.
struct Footprint {
  int64_t weights = 0, gradients = 0, optimizer = 0;
  /// Weights and gradients on their way, and the copy that a checkpoint is written from.
  int64_t buffers = 0;
  int64_t activations = 0;
  /// What it takes from other ranks in a step.
  int64_t traffic = 0;

  int64_t memory() const { return weights + gradients + optimizer + buffers + activations; }
};

/// That of each stage's ranks, given the costs of one micro-batch. Never communicates.
std::vector<Footprint> estimate(const Model& model, const std::vector<PartCost>& costs, const Layout& layout);

}  // namespace lockstep
