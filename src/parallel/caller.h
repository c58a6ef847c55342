#pragma once

// For models and training loops that are written in another language.

#include <torch/nn/module.h>

#include <exception>

namespace lockstep::parallel {

/// Among a Model's modules, it stands for one whose forward pass is collective.
struct CollectiveModule : torch::nn::Module {};

/// What DistributedDataParallel needs from the language that calls backward().
struct Caller {
  /// Throws the error in a form that keeps its type on the way out of a backward pass.
  void (*raise)(std::exception_ptr) = std::rethrow_exception;
  /// Whether a loss scaler is waiting to see gradients that are not finite.
  bool (*has_loss_scaler)() = [] { return false; };
};

void set_caller(const Caller& caller);

}  // namespace lockstep::parallel
