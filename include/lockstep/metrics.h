#pragma once

#include <array>
#include <optional>

#include "lockstep/data.h"
#include "lockstep/model.h"

namespace lockstep {

struct Metrics {
  /// The mean over samples.
  double loss = 0;
  /// From 0 to 1. Nothing unless the targets are class numbers for dimension 1 of the outputs.
  std::optional<double> accuracy;
  int64_t samples = 0;
};

/// Adds up a rank's batches.
class Meter {
 public:
  /// `loss` is the batch's mean. An empty batch adds nothing.
  void add(const at::Tensor& loss, const at::Tensor& outputs, const at::Tensor& targets);
  /// Over the batches of all ranks, and the same on each. Collective.
  Metrics total(const Group& group = {}) const;
  /// A view of this rank's sums, which may be added to those of another Meter.
  at::Tensor sums();

 private:
  enum Sum { kSamples, kLoss, kLabels, kCorrect };
  std::array<double, 4> sums_ = {};
  /// More of the same, on a GPU, until they are asked for. Never changed in place, as copies share it.
  at::Tensor on_gpu_;
};

struct EvaluateOptions {
  int64_t batch_size = 256;
  /// Compiles the forward pass, which takes about as long as one batch does without.
  bool replay = false;
  /// Called equally often on every rank, so it may communicate. If it throws, it must do so on all.
  std::function<void()> after_batch;
};

/// Scores the model in evaluation mode, with each sample counted once, after synchronize(). Collective: for
/// one rank to evaluate alone, pass Group().
Metrics evaluate(const Group& group, const Model& model, const data::Dataset& dataset,
                 const Loss& loss = cross_entropy, const EvaluateOptions& options = {});

}  // namespace lockstep
