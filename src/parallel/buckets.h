#pragma once

#include <deque>
#include <vector>

#include "kernels/dtype.h"
#include "lockstep/model.h"

namespace lockstep::parallel {

/// Slots and shards start on cache lines, so that no two ranks write to one.
inline constexpr int64_t kLineBytes = 64;

struct Bucket;

/// A parameter's place in a bucket. Its views have the parameter's sizes and strides.
struct Slot {
  std::string name;
  /// Undefined once the model has dropped the parameter.
  at::Tensor parameter;
  Bucket* bucket = nullptr;
  /// Among the slots of all buckets, and in elements within its own.
  size_t index = 0;
  int64_t offset = 0;
  at::Tensor gradient;
  /// Undefined unless the bucket holds weights.
  at::Tensor weight;

  bool has_gradient() const { return parameter.defined() && parameter.grad().defined(); }
  /// Makes `gradient` hold the parameter's gradient, which becomes that view, or zeros if it has none.
  void collect() const;
  /// Makes the parameter's gradient the view, or undefined.
  void expose(bool used) const;
  /// Moves the parameter's values into `weight`, if they are elsewhere.
  void hold_weight() const;
};

/// Parameters of one dtype and device, end to end in flat tensors that divide evenly among the ranks.
struct Bucket {
  size_t index = 0;
  std::vector<Slot> slots;
  at::Tensor gradients, weights;
  /// The same tensors of every rank. Empty unless this rank can address them all.
  std::vector<at::Tensor> peer_gradients, peer_weights;
  /// The elements that this rank owns when the work on a bucket is divided.
  int64_t shard_begin = 0, shard_size = 0;

  at::Tensor shard(const at::Tensor& flat) const { return flat.narrow(0, shard_begin, shard_size); }
};

struct BucketOptions {
  /// A bucket takes parameters until it has this many bytes.
  size_t bytes = size_t{25} << 20;
  bool hold_weights = false;
};

/// The flat storage of all data parallelism. Buckets are only ever added, so a slot and its shard never move.
class Buckets {
 public:
  Buckets(Group group, BucketOptions options) : group_(std::move(group)), options_(options) {}

  /// Gives slots to `parameters`, last first: roughly the order in which backward reaches them. Collective.
  void add(const NamedTensors& parameters);
  /// The same for parameters that lie in `weights` already, whose size must divide evenly. Collective.
  const Bucket& add(const at::Tensor& weights, std::vector<Slot> slots);

  /// The ranks that have the same buckets.
  const Group& group() const { return group_; }
  const std::deque<Bucket>& all() const { return buckets_; }
  const std::vector<Slot*>& slots() const { return slots_; }
  bool has_gpu() const;

 private:
  void allocate(Bucket& bucket, int64_t elements);

  Group group_;
  BucketOptions options_;
  std::deque<Bucket> buckets_;
  std::vector<Slot*> slots_;
};

/// One-dimensional zeros that the group's ranks on this host can address. Collective.
at::Tensor addressable_zeros(const Group& group, int64_t size, const at::TensorOptions& options);

/// The strides of `tensor` if its elements fill a block of memory, and else contiguous ones.
at::DimVector dense_strides(const at::Tensor& tensor);

/// The dtype of a tensor that the update kernels can take, and nothing for any other.
std::optional<kernels::DType> kernel_dtype(const at::Tensor& tensor);

/// For tensors whose elements each fill a block of memory. It waits once for all that are on GPUs.
double sum_of_squares(at::TensorList dense);

}  // namespace lockstep::parallel
