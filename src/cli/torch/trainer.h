#pragma once

#include "lockstep/lockstep.h"
#include "workloads.h"

namespace lockstep::cli {

/// One rank's parts for training a workload: the same for `train` and `bench train`.
struct Trainer {
  Trainer(const Group& world, const Workload& workload, const data::Dataset& samples, uint64_t seed,
          bool drop_last)
      : model((torch::manual_seed(seed), workload.build())),
        optimizer(tensors_of(model.parameters()), workload.optimizer),
        step(world, model, optimizer, workload.loss),
        loader(world, samples, {.batch_size = workload.batch_size, .drop_last = drop_last, .seed = seed}) {}

  Model model;
  optim::SGD optimizer;
  TrainStep step;
  Loader loader;

 private:
  static std::vector<at::Tensor> tensors_of(const NamedTensors& named) {
    std::vector<at::Tensor> tensors;
    for (const auto& [name, tensor] : named) tensors.push_back(tensor);
    return tensors;
  }
};

}  // namespace lockstep::cli
