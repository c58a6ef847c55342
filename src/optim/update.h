#pragma once

#include <optional>
#include <span>

#include "kernels/update_rule.h"
#include "lockstep/optim.h"
#include "parallel/buckets.h"

namespace lockstep::optim {

/// The optimizer's state for a range of a parameter's elements, in the order that they have in memory.
struct SliceState : torch::optim::OptimizerCloneableParamState<SliceState> {
  /// The optimizer finds the state by this tensor's address, which no other may then come to have.
  at::Tensor parameter;
  int64_t step = 0;
  int64_t begin = 0, size = 0;
  /// The parameter's when the state was made. The strides fix that order.
  at::DimVector sizes, strides;
  /// Each of one dimension.
  std::vector<at::Tensor> moments;
  /// The ranks that hold the other ranges. Nothing if this is the whole.
  std::optional<Group> shared_with;
};

/// Each group's learning rate before a schedule changed it, which an archive keeps. Empty with no schedule.
std::vector<double>& initial_rates(Optimizer& optimizer);

/// The state of `parameter`, or null if it has none yet.
SliceState* find_state(const Optimizer& optimizer, const at::Tensor& parameter);

/// `tensor` itself if it has these strides, and else a copy that does.
at::Tensor with_strides(const at::Tensor& tensor, at::IntArrayRef strides);

/// Moments of half-precision parameters are float32.
at::TensorOptions moment_options(const at::Tensor& parameter);

/// The state for what this rank holds of `parameter`, given that or the whole's. Throws for any other.
ParameterState fitted(const at::Tensor& parameter, ParameterState state);

/// Cuts down state that is from before its parameter became a piece.
void follow_pieces(Optimizer& optimizer);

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

/// Makes a copy of a slice of `whole` the parameter's state. `strides` are those of its dense values.
SliceState& store_state(Optimizer& optimizer, const at::Tensor& parameter, const ParameterState& whole,
                        at::IntArrayRef strides, const Slice& slice);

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
