#pragma once

#include <torch/optim/optimizer.h>

#include <functional>
#include <memory>
#include <optional>

#include "lockstep/comm_hook.h"
#include "lockstep/model.h"
#include "lockstep/replay_status.h"

namespace lockstep {

struct TrainStepOptions {
  /// How many calls make one update.
  int accumulate = 1;
  /// Clips the averaged gradient to this norm, over all parameters.
  std::optional<double> max_grad_norm;
  /// Whether every rank takes rank 0's buffers at each update.
  bool broadcast_buffers = true;
  /// The dtype for Autocast around the forward pass and the loss. With at::kHalf the loss is scaled.
  std::optional<at::ScalarType> autocast;
  size_t bucket_bytes = size_t{25} << 20;
  /// Takes the place of each bucket's reduction.
  CommHook comm_hook;
  /// Records forward and backward, and runs them as one compiled program.
  bool replay = false;
  /// With replay, the most calls from one recording to the next. Only then does the model's own code run. By
  /// default that is every call, unless a step is so short that this would slow it.
  std::optional<int> replay_check_every;
  /// Whether ranks with the same weights divide the state of a lockstep::optim optimizer, and the update.
  bool shard_optimizer = true;
};

/// A whole training step: forward, backward, the average over ranks, and the update.
///
/// The gradient is that of the mean loss over all samples of all ranks, however they are divided. With a
/// lockstep::optim optimizer, each rank reduces, updates and publishes its slice of the weights in one pass.
/// Every rank must make every call, with an empty batch if it has no samples. The optimizer must outlive
/// this. The model may be a FullyShardedDataParallel or a Pipeline, and the group is then all its ranks.
class TrainStep {
 public:
  /// Gives every rank the parameters and buffers of rank 0, and a random stream of its own. Collective.
  TrainStep(const Group& group, const Model& model, torch::optim::Optimizer& optimizer,
            Loss loss = cross_entropy, const TrainStepOptions& options = {});
  TrainStep(TrainStep&&) noexcept;
  TrainStep& operator=(TrainStep&&) noexcept;
  ~TrainStep();

  /// Returns this rank's loss, which is 0 for an empty batch.
  at::Tensor operator()(const at::Tensor& inputs, const at::Tensor& targets);
  /// For any other form of model or loss: `mean_loss` computes a mean over `count` samples or tokens. It is
  /// not called for a count of 0, unless the model has a SyncBatchNorm.
  at::Tensor operator()(int64_t count, const std::function<at::Tensor()>& mean_loss);
  /// The same for a `forward` that gives the mean loss and then any outputs, all of which this returns. If it
  /// takes nothing but the model and the tensors of `batch`, replay need not call it every time. Leave
  /// `batch` empty otherwise.
  std::vector<at::Tensor> operator()(int64_t count, const std::vector<at::Tensor>& batch,
                                     const std::function<std::vector<at::Tensor>()>& forward);

  /// Updates now if any calls have accumulated. Collective.
  void flush();
  /// For ranks with different numbers of batches: every rank calls this after its last one, and it returns
  /// when all have. Until then this rank takes part in the others' updates with no samples, and after each
  /// calls `after_update`, which must do what they do, such as stepping a scheduler.
  void join(const std::function<void()>& after_update = {});
  /// Whether calls have accumulated since the last update. A checkpoint cannot be saved then.
  bool accumulating() const;

  /// The model's outputs for the last inputs. Undefined for an empty batch, and on all but a pipeline's last
  /// stage.
  const at::Tensor& outputs() const;
  /// The last update's gradient norm before clipping. Nothing without max_grad_norm.
  std::optional<double> grad_norm() const;
  const ReplayStatus& replay_status() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep
