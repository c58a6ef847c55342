#pragma once

#include <optional>
#include <span>

#include "kernels/update_rule.h"
#include "lockstep/optim.h"
#include "parallel/buckets.h"

namespace lockstep::optim {

/// The optimizer's state for a range of a parameter's elements, in the order that they have in memory.
struct SliceState : torch::optim::OptimizerCloneableParamState<SliceState> {
  int64_t step = 0;
  int64_t begin = 0, size = 0;
  /// The parameter's strides, which fix that order.
  at::DimVector strides;
  /// Each of one dimension.
  std::vector<at::Tensor> moments;
  /// The ranks that hold the other ranges. Nothing if this is the whole.
  std::optional<Group> shared_with;
};

/// The state of `parameter`, or null if it has none yet.
SliceState* find_state(const Optimizer& optimizer, const at::Tensor& parameter);

/// Moments of half-precision parameters are float32.
at::TensorOptions moment_options(const at::Tensor& parameter);

/// Throws if the state is sharded.
void require_whole(const SliceState* state);

struct Member {
  at::Tensor parameter;
  const GroupOptions::Value* options;
};

/// The parameters of all groups, a tied one once. Throws for any options or parameter that cannot be updated.
std::vector<Member> members_of(const Optimizer& optimizer);

/// A hash of the options of all groups.
uint32_t fingerprint(const Optimizer& optimizer);

/// A range of a parameter's elements to update. Each pointer is to the first element of that range.
struct Slice {
  int64_t begin = 0, size = 0;
  /// The gradient is `scale` times the sum of these.
  std::span<const std::byte* const> gradients;
  double scale = 1;
  /// Each receives the new weights.
  std::span<std::byte* const> targets;
  /// The ranks that update the other ranges, if there are any.
  const Group* shared_with = nullptr;
};

/// The range of a slot that lies in this rank's shard of its bucket.
Slice slice_of(const parallel::Slot& slot, const Group& group);

/// Cuts whole state down to a slice of `weights`, which holds the parameter's values densely.
SliceState& cut_state(Optimizer& optimizer, const at::Tensor& parameter, const at::Tensor& weights,
                      const Slice& slice);

/// Collects the updates that are for GPUs, so that a few launches do them all.
class GpuUpdates {
 public:
  void add(at::Device device, const kernels::UpdateJob& job) { jobs_[device].push_back(job); }
  void launch();

 private:
  std::unordered_map<at::Device, std::vector<kernels::UpdateJob>> jobs_;
};

/// Takes one step on a slice of `weights`, which holds the member's values densely. The slice may be empty.
/// Whole state is cut down to the slice. On a GPU it has one gradient and one target, and waits in `later`.
void update(Optimizer& optimizer, const Member& member, const at::Tensor& weights, const Slice& slice,
            GpuUpdates& later);

}  // namespace lockstep::optim
