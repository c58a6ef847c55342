#pragma once

#include "lockstep/train_step.h"
#include "parallel/replica.h"
#include "replay/player.h"

namespace lockstep::step {

/// The forward and backward passes of a batch, eagerly or under replay. They add to the gradients in the
/// slots.
class Passes {
 public:
  /// The loss, and then any outputs.
  using Results = std::vector<at::Tensor>;
  using Forward = std::function<Results()>;

  explicit Passes(const TrainStepOptions& options);

  /// `batch` is all that `forward` takes apart from the model, or empty if that is not known.
  Results run(const parallel::Replica& replica, int64_t count, const Forward& forward,
              const std::vector<at::Tensor>& batch);
  /// For the replica's listener.
  void on_gradient(const parallel::Replica& replica, const at::Tensor& parameter) const;

  /// Whether a run that has thrown may have changed gradients.
  bool reached_backward() const { return reached_backward_; }
  const ReplayStatus& replay_status() const { return player_.status(); }

 private:
  Results run_code(const Forward& forward);

  std::optional<at::ScalarType> autocast_;
  bool replay_;
  std::optional<int> check_every_;
  replay::Player player_;
  // A tensor, so that another count does not make another tape.
  at::Tensor count_ = at::zeros({}, at::kDouble);
  bool in_backward_ = false, reached_backward_ = false;
};

}  // namespace lockstep::step
