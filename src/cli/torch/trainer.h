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
      : Trainer(world, task, flags, drop_last, choose_device(world, flags.layout.device)) {}

  at::Device device;
  std::unique_ptr<optim::Optimizer> optimizer;
  TrainStep step;
  Loader loader;

 private:
  Trainer(const Group& world, const Task& task, const TrainFlags& flags, bool drop_last, at::Device device)
      : Placement(world, build(world, task, flags, device), flags.layout, task.splits.train,
                  task.workload.batch_size),
        device(device),
        optimizer((task.load_pretrained(model), task.optimizer(model))),
        step(world, model, *optimizer, task.workload.loss,
             {.autocast = dtype_of(flags.precision),
              .replay = true,
              .replay_check_every = kCheckEvery,
              .shard_optimizer = flags.layout.shard != "none"}),
        loader(mesh, task.splits.train.to(device),
               {.batch_size = task.workload.batch_size, .drop_last = drop_last, .seed = flags.seed}) {}

  static Model build(const Group& world, const Task& task, const TrainFlags& flags, at::Device device) {
    torch::manual_seed(flags.seed);
    Recipe recipe{task.splits.classes};
    if (!is_plain(flags.layout))
      recipe.on_block = [&](const Model& block) { spread(world, moved(block, device)); };
    return moved(task.workload.build(recipe), device);
  }
};

}  // namespace lockstep::cli
