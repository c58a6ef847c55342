#pragma once

// What can be done with a model that has parts.

#include <vector>

#include "lockstep/model.h"

namespace lockstep {

/// Moves each part to its device, and returns the model with a forward pass that moves the activations along.
/// The result comes back to the device of the inputs.
Model model_parallel(const Model& model, const std::vector<at::Device>& devices);

/// Activation checkpointing: the part keeps only its input, and runs again in the backward pass, with the
/// same random numbers and autocast. Its buffers change only once.
Part recomputed(Part part);
/// The model with every part so.
Model recomputed(const Model& model);

struct PartCost {
  /// Its multiply-adds, and their equivalent for the bytes that it moves.
  double work = 0;
  /// Of all the tensors that it makes, of those that live on until the backward pass, and of its output.
  int64_t made_bytes = 0, kept_bytes = 0, output_bytes = 0;
};

/// Runs each part on an example batch, and changes nothing. Work is counted instead of timed, so that every
/// rank and every run arrives at the same split, and so at the same bits. The weights may have been spread.
std::vector<PartCost> measure(const Model& model, const at::Tensor& inputs);

/// How many parts each stage should have, for the busiest stage to have the least work.
std::vector<int> balance(const std::vector<PartCost>& costs, int stages);

}  // namespace lockstep
