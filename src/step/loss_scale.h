#pragma once

#include <memory>

#include "lockstep/model.h"

namespace lockstep::step {

/// The factor that keeps small gradients within the range of float16. It moves as PyTorch's GradScaler does,
/// and alike on all ranks. It belongs to the model, so that a checkpoint finds it, and may restore it before
/// or after the TrainStep is made.
struct LossScale {
  /// Null if the model has none.
  static std::shared_ptr<LossScale> find(const Model& model);
  /// Gives the model one if it has none.
  static std::shared_ptr<LossScale> of(const Model& model);

  void note_success();
  /// For a gradient that is not finite. False if the scale cannot be the cause. Gradients are sums over
  /// `samples`, so they are scaled by that number too.
  bool try_to_lower(double samples);

  double value = 65536;
  /// Since the value last changed.
  int successes = 0;
};

}  // namespace lockstep::step
