#pragma once

#include "lockstep/lockstep.h"
#include "placement.h"
#include "workloads.h"

namespace lockstep::cli {

/// One rank's parts for training a workload: the same for `train` and `bench train`.
struct Trainer : Placement {
  /// The built-in models' code depends on nothing but shapes and modes.
  static constexpr int kCheckEvery = 1024;

  Trainer(const Group& world, const Task& task, const TrainFlags& flags, bool drop_last)
      : Placement(world, build(world, task, flags), flags.layout, task.splits.train,
                  task.workload.batch_size),
        optimizer((task.load_pretrained(model), task.optimizer(model))),
        step(world, model, *optimizer, task.workload.loss,
             {.autocast = flags.precision == "bf16" ? std::optional(at::kBFloat16) : std::nullopt,
              .replay = true,
              .replay_check_every = kCheckEvery,
              .shard_optimizer = flags.layout.shard != "none"}),
        loader(mesh, task.splits.train,
               {.batch_size = task.workload.batch_size, .drop_last = drop_last, .seed = flags.seed}) {}

  std::unique_ptr<optim::Optimizer> optimizer;
  TrainStep step;
  Loader loader;

 private:
  static Model build(const Group& world, const Task& task, const TrainFlags& flags) {
    torch::manual_seed(flags.seed);
    Recipe recipe{task.splits.classes};
    if (!is_plain(flags.layout)) recipe.on_block = [&](const Model& block) { spread(world, block); };
    return task.workload.build(recipe);
  }
};

}  // namespace lockstep::cli
