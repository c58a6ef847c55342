#pragma once

#include "lockstep/group.h"

namespace lockstep {

/// How ranks are arranged: stages × replicas × shards of them.
struct MeshShape {
  /// Of a pipeline. Each has other parts of the model.
  int stages = 1;
  /// How many ranks share one copy of a stage's weights.
  int shards = 1;

  /// Throws an InputError that shows the arithmetic, unless this shape fits.
  int replicas(int ranks) const;
};

/// This rank's groups. A rank's number is (stage × replicas + replica) × shards + shard, so the shards of a
/// replica are neighbours: with as many shards as ranks on a host, only gradients cross between hosts.
class Mesh {
 public:
  /// Collective.
  Mesh(const Group& world, const MeshShape& shape);

  const Group& world() const { return world_; }
  /// The ranks of this stage, which take different samples.
  const Group& data() const { return data_; }
  /// Those of data() that hold the other shards of this replica.
  const Group& shards() const { return shards_; }
  /// Those of data() that hold the same weights as this rank.
  const Group& replicas() const { return replicas_; }
  /// One rank of each stage, in order, which all take the same samples.
  const Group& stages() const { return stages_; }

  bool is_last_stage() const { return stages_.rank() == stages_.size() - 1; }

 private:
  Group world_, data_, shards_, replicas_, stages_;
};

}  // namespace lockstep
