#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "commands.h"
#include "progress.h"
#include "run_folder.h"
#include "trainer.h"

namespace lockstep::cli {
namespace {

struct Epoch {
  int number = 0;
  Metrics train, valid;
  double samples_per_second = 0;

  // Higher is better.
  double score() const { return valid.accuracy.value_or(-valid.loss); }

  std::string json() const {
    using Json = nlohmann::ordered_json;
    const auto accuracy = [](const Metrics& metrics) {
      return metrics.accuracy ? Json(*metrics.accuracy) : Json();
    };
    return Json{{"epoch", number},
                {"train_loss", train.loss},
                {"train_accuracy", accuracy(train)},
                {"valid_loss", valid.loss},
                {"valid_accuracy", accuracy(valid)},
                {"valid_samples", valid.samples},
                {"samples_per_second", std::round(samples_per_second)}}
        .dump();
  }

  std::string text(int epochs) const {
    const auto figures = [](const Metrics& metrics) {
      return fmt::format("loss {:.4f}", metrics.loss) +
             (metrics.accuracy ? fmt::format(" accuracy {:.2f}%", 100 * *metrics.accuracy) : "");
    };
    return fmt::format("epoch {}/{}  train {}  valid {}  {:.0f} samples/s", number, epochs, figures(train),
                       figures(valid), samples_per_second);
  }
};

// What every rank shares. Only rank 0 is sure to have the folder.
struct Run {
  const TrainFlags& flags;
  Task task;
  std::optional<RunFolder> folder;

  Epoch train_epoch(const Group& world, Trainer& trainer, int number) const {
    const int64_t steps = trainer.loader.size();
    ProgressBar bar(world.rank() == 0, fmt::format("epoch {}/{}", number, flags.epochs), steps,
                    steps * (flags.epochs - number),
                    std::min(task.workload.batch_size * world.size(), task.splits.train.size()));
    const Stopwatch watch;
    Meter meter;
    for (const auto& [inputs, targets] : trainer.loader) {
      const at::Tensor loss = trainer.step(inputs, targets);
      meter.add(loss, trainer.step.outputs(), targets);
      bar.advance(loss.item<double>());
    }
    Epoch epoch{.number = number, .train = meter.total(world)};
    epoch.samples_per_second = epoch.train.samples / watch.seconds();
    epoch.valid = evaluate(world, trainer.model, task.splits.valid, task.workload.loss,
                           {.batch_size = task.workload.eval_batch_size});
    if (!std::isfinite(epoch.valid.loss))
      throw NonFiniteError("the validation loss is not finite: lower --lr");
    return epoch;
  }

  void on_rank(const Group& world) const {
    Trainer trainer(world, task, flags.seed, /*drop_last=*/false);
    const auto out = folder ? folder->path() : "";
    double best = -std::numeric_limits<double>::infinity();
    for (int number = 1; number <= flags.epochs; ++number) {
      const Epoch epoch = train_epoch(world, trainer, number);
      save(world, trainer.model, out / kLastWeights, task.metadata);
      if (epoch.score() > best) save(world, trainer.model, out / kBestWeights, task.metadata);
      best = std::max(best, epoch.score());
      if (world.rank() != 0) continue;
      folder->append_metrics(epoch.json());
      fmt::print("{}\n", flags.json ? epoch.json() : epoch.text(flags.epochs));
      std::fflush(stdout);
    }
    if (world.rank() == 0) fmt::print(stderr, "The weights and metrics are in {}\n", out.string());
  }
};

}  // namespace

void train(const TrainFlags& flags) {
  // Before the ranks start, so that they share one copy, and bad input leaves no folder behind.
  Run run{flags, prepare(flags)};
  if (current_job().rank == 0) run.folder.emplace(flags.out, flags.model);
  spawn(flags.nproc, [&](const Group& world) { run.on_rank(world); });
}

}  // namespace lockstep::cli
