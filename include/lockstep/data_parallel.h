#pragma once

#include <memory>
#include <vector>

#include "lockstep/model.h"

namespace lockstep {

/// Runs a model on several devices in one process: each has a replica and a thread, which both last. A call
/// divides the batch among them and joins their outputs. Backward runs on the same threads, and leaves the
/// gradients in the model's own parameters, for any optimizer.
class DataParallel {
 public:
  /// For a model whose clone() works, as that of LibTorch's modules does. A device may be named several
  /// times: the CPU's threads are divided among its replicas.
  template <class M>
  DataParallel(const torch::nn::ModuleHolder<M>& model, const std::vector<at::Device>& devices)
      : DataParallel(model, devices, [&] { return std::dynamic_pointer_cast<M>(model->clone()); }) {}

  /// For any other: `build` returns a new module of the same shape, in a holder or shared pointer.
  DataParallel(const Model& model, const std::vector<at::Device>& devices,
               const std::function<Model()>& build);

  /// The result is on the device of the model's parameters.
  at::Tensor operator()(const at::Tensor& inputs) const;

  /// The model with this as its forward pass, for TrainStep and evaluate.
  operator Model() const;  // NOLINT(google-explicit-constructor)

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace lockstep
