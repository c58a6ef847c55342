#pragma once

#include "lockstep/mesh.h"
#include "parallel/buckets.h"
#include "parallel/piece.h"

namespace lockstep::parallel {

/// Parameters of one dtype and device that are sharded as one: end to end, and cut into equal shards.
class Flat {
 public:
  struct Member {
    std::string name;
    at::Tensor parameter;
    Piece piece;
    /// Where it starts in the whole flat, and where its piece does in the shard.
    int64_t offset = 0, shard_offset = 0;
    /// What the parameter is while the flat is open, and otherwise.
    at::Tensor whole, own;
    /// Whether it has had a gradient since the last update.
    bool used = false;
    /// Autograd's count of its changes, when the present pass began.
    int64_t version = 0;
  };

  /// The shard holds zeros, and the parameters are not changed yet. Collective.
  Flat(const Mesh& mesh, const NamedTensors& parameters);

  /// Whether the ranks' shards lie end to end in memory that this rank can address, and need no gathering.
  bool in_place() const { return in_place_; }
  bool is_open() const { return is_open_; }
  int64_t whole_size() const { return whole_.numel(); }

  /// Makes the parameters whole. Unless the flat is in place, this takes the memory of `gathered`.
  void open(const at::Tensor& gathered = {});
  void close();
  /// Throws if a parameter has been written to in this pass: that would race with other ranks, or be lost.
  void require_unchanged() const;

  bool has_gradients() const;
  /// Moves the parameters' gradients into a tensor of the whole size, with zeros for those that have none.
  void move_gradients(const at::Tensor& to);

  std::vector<Member> members;
  at::Tensor shard;
  /// The shard's, from the time that a member is trainable.
  const Bucket* bucket = nullptr;
  /// Whether the bucket's gradients belong to the coming update.
  bool has_sums = false;
  /// How many calls of units need it open.
  int users = 0;

 private:
  at::Tensor whole_;
  bool in_place_ = false, is_open_ = false;
};

/// Frees the memory of a tensor and of all its views, which autograd may have saved. Until restore_memory(),
/// autograd refuses those as modified, where it would otherwise crash.
void free_memory(const at::Tensor& tensor);
/// Gives them the memory of `source`.
void restore_memory(const at::Tensor& tensor, const at::Tensor& source);

}  // namespace lockstep::parallel
