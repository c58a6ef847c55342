#pragma once

#include <c10/core/Event.h>

#include "lockstep/train_step.h"
#include "parallel/replica.h"
#include "parallel/stage_run.h"
#include "replay/player.h"
#include "step/loss_scale.h"

namespace lockstep::step {

/// The forward and backward passes of a batch, eagerly or under replay. They add to the gradients in the
/// slots.
class Passes {
 public:
  /// The loss, and then any outputs.
  using Results = std::vector<at::Tensor>;
  using Forward = std::function<Results()>;

  Passes(const Model& model, const TrainStepOptions& options);

  /// `batch` is all that `forward` takes apart from the model, or empty if that is not known.
  Results run(const parallel::Replica& replica, int64_t count, const Forward& forward,
              const std::vector<at::Tensor>& batch);
  /// For a model that is only sharded. With no `forward`, this rank just serves the others.
  Results run(const parallel::Division& division, int64_t count, const Forward& forward);
  /// For a pipeline: the loss, and then the outputs of each micro-batch.
  Results run(const parallel::Division& division, const at::Tensor& inputs, const at::Tensor& targets,
              const Loss& loss);
  /// For the replica's listener.
  void on_gradient(const parallel::Replica& replica, const at::Tensor& parameter);
  /// Has a GPU's current stream wait until backward has filled a bucket. False if that point is not known.
  bool await_gradients(const parallel::Bucket& bucket) const;

  /// Whether a run that has thrown may have changed gradients.
  bool reached_backward() const { return reached_backward_; }
  const ReplayStatus& replay_status() const { return player_.status(); }

  /// What the gradients have been multiplied by.
  double scale() const { return loss_scale ? loss_scale->value : 1; }

  /// Null but under float16.
  const std::shared_ptr<LossScale> loss_scale;

 private:
  Results run_code(const Forward& forward, const parallel::Division* division = nullptr);
  void set_count(int64_t count, const Model& model);
  void play(const std::function<void()>& body) { replay_ ? player_.run(body) : body(); }

  std::optional<at::ScalarType> autocast_;
  bool replay_;
  std::optional<int> check_every_;
  replay::Player player_;
  // A tensor, so that another count does not make another tape.
  at::Tensor seed_;
  double seed_value_ = 0;
  // On GPUs, without replay: by bucket, when its latest gradient is in place.
  std::map<size_t, c10::Event> filled_;
  std::mutex mutex_;
  bool is_replica_ = false, in_backward_ = false, reached_backward_ = false;
};

}  // namespace lockstep::step
