#pragma once

#include "lockstep/lockstep.h"
#include "workloads.h"

namespace lockstep::cli {

/// One rank's parts for training a workload: the same for `train` and `bench train`.
struct Trainer {
  /// The built-in models' code depends on nothing but shapes and modes.
  static constexpr int kCheckEvery = 1024;

  Trainer(const Group& world, const Task& task, uint64_t seed, bool drop_last, bool bf16 = false)
      : model((torch::manual_seed(seed), task.build())),
        optimizer(task.optimizer(model)),
        step(world, model, *optimizer, task.workload.loss,
             {.autocast = bf16 ? std::optional(at::kBFloat16) : std::nullopt,
              .replay = true,
              .replay_check_every = kCheckEvery}),
        loader(world, task.splits.train,
               {.batch_size = task.workload.batch_size, .drop_last = drop_last, .seed = seed}) {}

  Model model;
  std::unique_ptr<optim::Optimizer> optimizer;
  TrainStep step;
  Loader loader;
};

}  // namespace lockstep::cli
