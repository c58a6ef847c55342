// Times whole steps, loading included, by the same procedure as bench/peers/train.py.

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "commands.h"
#include "progress.h"
#include "trainer.h"

namespace lockstep::cli {
namespace {

class Steps {
 public:
  Steps(const Group& world, const Task& task, const TrainFlags& recipe)
      : world_(world), trainer_(world, task, recipe, /*drop_last=*/true), batch_(trainer_.loader.begin()) {}

  // The slowest rank's time.
  double seconds_for(int64_t count) {
    world_.barrier();
    const Stopwatch watch;
    for (int64_t i = 0; i < count; ++i) {
      loss = trainer_.step(batch_->inputs, batch_->targets);
      if (++batch_ == trainer_.loader.end()) batch_ = trainer_.loader.begin();
    }
    const at::Tensor seconds = at::scalar_tensor(watch.seconds(), at::kDouble);
    world_.all_reduce(seconds, ReduceOp::Max);
    return seconds.item<double>();
  }

  int replicas() const { return trainer_.mesh.data().size(); }

  at::Tensor loss;

 private:
  Group world_;
  Trainer trainer_;
  Loader::Iterator batch_;
};

double rounded(double value, double parts) { return std::round(value * parts) / parts; }

void time_steps(const Group& world, const Task& task, const TrainFlags& recipe, const BenchTrainFlags& flags,
                const Stopwatch& since_start) {
  const Workload& workload = task.workload;
  const bool bf16 = flags.precision == "bf16";
  Steps steps(world, task, recipe);
  steps.seconds_for(3);
  const double warm_up = since_start.seconds();
  const int64_t count = std::max<int64_t>(2, flags.seconds / steps.seconds_for(3));
  std::array runs = {steps.seconds_for(count), steps.seconds_for(count), steps.seconds_for(count)};
  std::ranges::sort(runs);
  if (world.rank() != 0) return;

  const double step_ms = 1e3 * runs[1] / count;
  const int64_t speed = std::llround(count * workload.batch_size * steps.replicas() / runs[1]);
  const nlohmann::ordered_json result = {{"workload", workload.name},
                                         {"mode", "lockstep"},
                                         {"bf16", bf16},
                                         {"ranks", world.size()},
                                         {"step_ms", rounded(step_ms, 1e4)},
                                         {"samples_per_second", speed},
                                         {"warm_up_s", rounded(warm_up, 10)},
                                         {"loss", rounded(steps.loss.item<double>(), 1e3)}};
  fmt::print("{}\n", flags.json
                         ? result.dump()
                         : fmt::format("{:<10} {} rank{} {:9.3f} ms a step {:9} samples/s", workload.name,
                                       world.size(), world.size() > 1 ? "s" : "", step_ms, speed));
  std::fflush(stdout);
}

}  // namespace

void bench_train(const BenchTrainFlags& flags) {
  std::vector<Workload> workloads;
  workloads.reserve(flags.workloads.size());
  for (const std::string& name : flags.workloads) workloads.push_back(workload_named(name));
  for (const Workload& workload : workloads) {
    const Stopwatch since_start;
    TrainFlags recipe{.model = workload.name,
                      .batch_size = flags.batch_size,
                      .precision = flags.precision,
                      .layout = flags.layout};
    if (workload.takes_images()) {
      if (flags.data.empty())
        throw InputError(workload.name + " needs --data, with the folder that holds mnist/ and cifar10/");
      recipe.data = flags.data / (workload.inputs == Inputs::Digits ? "mnist" : "cifar10");
    }
    const Task task = prepare(recipe);
    check_layout(flags.layout, task, flags.nproc);
    spawn(flags.nproc, [&](const Group& world) { time_steps(world, task, recipe, flags, since_start); });
  }
}

}  // namespace lockstep::cli
