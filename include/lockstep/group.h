#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/error.h"
#include "lockstep/reduce_op.h"
#include "lockstep/work.h"

namespace c10d {
class Store;
}

namespace lockstep {

namespace comm {
class Engine;
}

inline constexpr int kAnySource = -1;

struct GroupOptions {
  /// How long a call waits for a peer that is alive but absent. A dead peer is noticed at once.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
  /// The address at which other hosts reach this one. Empty: the interface in GLOO_SOCKET_IFNAME, or else
  /// the address that reaches the store.
  std::string address;
  /// Ranks with different labels share no memory, as if they were on different hosts.
  std::string host_label;
  /// The number by which messages name each rank. Empty: its rank in this group.
  std::vector<int> global_ranks;
  /// Bytes that a rank stages at once. Larger chunks need fewer signals; smaller ones stay in the cache.
  size_t chunk_bytes = size_t{128} << 10;
};

/// A set of ranks that communicate: a cheap handle, whose copies are the same group.
///
/// Every rank must make the same collective calls in the same order, and each call checks that they did.
/// Tensors may have any strides, and be on the CPU or a GPU.
/// Results have the same bits on every rank and on every run.
class Group {
 public:
  using Tensor = at::Tensor;
  using Tensors = std::vector<at::Tensor>;

  /// A group of one.
  Group();
  /// Forms a group of `size` ranks that meet in `store`, whose keys no other group may use.
  Group(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, const GroupOptions& options = {});

  int rank() const;
  int size() const;
  /// This rank's place among the group's ranks on its host, and their number.
  int local_rank() const;
  int local_size() const;
  /// This rank's host among the group's, which are numbered in the order of their first ranks.
  int host() const;
  int host_count() const;
  void set_timeout(std::chrono::milliseconds timeout) const;

  /// The group of the ranks that pass the same `color`, ordered by `key` and then by rank. Collective.
  Group split(int color, int key = 0) const;
  /// The group of `ranks`, in that order, or nothing on other ranks. Collective, with one list for all.
  std::optional<Group> subgroup(const std::vector<int>& ranks) const;

  void barrier() const;
  void broadcast(const Tensor& tensor, int root = 0) const;
  void all_reduce(const Tensor& tensor, ReduceOp op = ReduceOp::Sum) const;
  /// Only the root's tensor changes.
  void reduce(const Tensor& tensor, int root = 0, ReduceOp op = ReduceOp::Sum) const;

  // A list holds one tensor a rank, of any sizes. One tensor in its place is cut into equal parts. This
  // rank's own part may be the very memory of its other argument.
  void all_gather(const Tensors& outputs, const Tensor& input) const;
  void all_gather(const Tensor& output, const Tensor& input) const;
  void reduce_scatter(const Tensor& output, const Tensors& inputs, ReduceOp op = ReduceOp::Sum) const;
  void reduce_scatter(const Tensor& output, const Tensor& input, ReduceOp op = ReduceOp::Sum) const;
  void all_to_all(const Tensors& outputs, const Tensors& inputs) const;
  void all_to_all(const Tensor& output, const Tensor& input) const;
  /// Only the root passes a list.
  void gather(const Tensors& outputs, const Tensor& input, int root = 0) const;
  void scatter(const Tensor& output, const Tensors& inputs, int root = 0) const;

  /// Every rank's bytes, of any lengths.
  std::vector<std::string> all_gather_strings(const std::string& bytes) const;

  /// Runs `collectives`, which calls this group, in the background. Its calls keep their place in the order:
  /// after all that was asked of the group before, and before all that is asked later.
  ///
  ///     Work work = world.async([=] { world.all_reduce(tensor); });
  Work async(std::function<void()> collectives) const;
  /// The same for tensors on `device`. On a GPU it runs on a stream of its own, after what is on the current
  /// one, and waiting for it makes the current stream follow. Keep its tensors alive until then.
  Work async(std::function<void()> collectives, at::Device device) const;

  // Messages from one rank with one tag arrive in order. The dtype and size must be the receiver's.
  void send(const Tensor& tensor, int destination, int tag = 0) const;
  /// Returns the sender.
  int recv(const Tensor& tensor, int source = kAnySource, int tag = 0) const;
  Work isend(const Tensor& tensor, int destination, int tag = 0) const;
  Work irecv(const Tensor& tensor, int source = kAnySource, int tag = 0) const;

  /// A zeroed tensor of this rank's own, in memory that its host's ranks can address, so that collectives on
  /// it or its views stage no copy. Collective, with one size for all.
  Tensor shared_zeros(at::IntArrayRef sizes, const at::TensorOptions& options = {}) const;
  /// For a view of a tensor from shared_zeros, the same view of each rank's tensor. Empty unless this rank
  /// can address them all. Any collective orders the accesses before it against those after it.
  Tensors peer_views(const Tensor& tensor) const;

  /// Fails the group on every rank, with `reason` unless it had failed already. Waits for no call.
  void abort(const std::string& reason) const;

 private:
  std::shared_ptr<comm::Engine> engine_;
};

}  // namespace lockstep
