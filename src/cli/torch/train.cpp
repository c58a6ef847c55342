#include <fmt/format.h>
#include <sys/mman.h>

#include <atomic>
#include <nlohmann/json.hpp>

#include "commands.h"
#include "progress.h"
#include "run_folder.h"
#include "trainer.h"

namespace lockstep::cli {
namespace {

// Even a pretrained ResNet needs about this many to fit a new head.
constexpr int64_t kFewSteps = 100;

struct Epoch {
  int64_t number = 0;
  Metrics train, valid;
  double samples_per_second = 0;

  // Higher is better.
  double score() const { return valid.accuracy.value_or(-valid.loss); }

  std::map<std::string, double> figures() const {
    std::map<std::string, double> all = {{"valid_loss", valid.loss}};
    if (train.accuracy) all["train_accuracy"] = *train.accuracy;
    if (valid.accuracy) all["valid_accuracy"] = *valid.accuracy;
    return all;
  }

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
    const auto scores = [](const Metrics& metrics) {
      return fmt::format("loss {:.4f}", metrics.loss) +
             (metrics.accuracy ? fmt::format(" accuracy {:.2f}%", 100 * *metrics.accuracy) : "");
    };
    return fmt::format("epoch {}/{}  train {}  valid {}  {:.0f} samples/s", number, epochs, scores(train),
                       scores(valid), samples_per_second);
  }
};

// What a checkpoint holds beside the trainer.
struct Progress {
  Meter meter;  // of the epoch under way
  double seconds = 0;
  double best_score = -std::numeric_limits<double>::infinity();
  int64_t best_epoch = 0;
  std::string last_metrics;  // the line of the last finished epoch
  int64_t global_batch = 0;
};

// One rank's run. An epoch's results reach the folder only after the checkpoint that ends it, and again when
// a run resumes from that. So after a kill at any moment, the folder ends as that of an unbroken run.
class Run {
 public:
  // Only rank 0 is sure to have the folder.
  Run(const Group& world, const TrainFlags& flags, const Task& task, const std::optional<RunFolder>& folder)
      : world_(world),
        flags_(flags),
        task_(task),
        folder_(folder),
        out_(world.all_gather_strings(folder ? folder->path().string() : "")[0]),
        trainer_(world, task, flags, /*drop_last=*/false),
        checkpoints_(world, out_ / kCheckpoints, state()) {}

  // Returns the signal that stopped it early, or 0.
  int train() {
    if (flags_.resume) resume();
    progress_.global_batch = global_batch();
    if (const int64_t steps = trainer_.loader.size() * flags_.epochs;
        task_.workload.inputs == Inputs::Images && steps < kFewSteps && step_ == 0)
      say(fmt::format("This run has only {} steps. To learn more, lower --batch-size or raise --epochs",
                      steps));
    if (epochs_done() < flags_.epochs) journal_.emplace(world_, out_, JournalOptions{step_, flags_.trace});
    while (epochs_done() < flags_.epochs) {
      int signal = train_epoch();
      if (signal == 0) signal = finish_epoch();
      if (signal != 0) {
        checkpoints_.wait();
        journal_->finish();
        say(fmt::format("Stopped at step {}. To go on, add --resume --out {}", step_, out_.string()));
        world_.barrier();  // the first rank to exit may have the others killed
        return signal;
      }
    }
    if (journal_) journal_->finish();
    say(fmt::format("The weights and metrics are in {}", out_.string()));
    return 0;
  }

 private:
  int64_t epochs_done() const { return trainer_.loader.position().epoch; }
  int64_t global_batch() const { return task_.workload.batch_size * trainer_.mesh.data().size(); }
  void say(const std::string& line) const {
    if (world_.rank() == 0) fmt::print(stderr, "{}\n", line);
  }

  TrainingState state() {
    return {.model = trainer_.model,
            .optimizers = {trainer_.optimizer.get()},
            .loader = trainer_.loader,
            .meters = {&progress_.meter},
            .values = {{"seconds", &progress_.seconds},
                       {"best_score", &progress_.best_score},
                       {"best_epoch", &progress_.best_epoch},
                       {"last_metrics", &progress_.last_metrics},
                       {"global_batch", &progress_.global_batch}},
            .identity = identity()};
  }

  Metadata identity() const {
    Metadata card = task_.metadata;
    return {{"model", card["model"]},
            {"data set", card["data"]},
            {"input", card["input"]},
            {"augmentation", card["augmented"]},
            {"--seed", std::to_string(flags_.seed)},
            {"--precision", flags_.precision}};
  }

  void resume() {
    const auto step = checkpoints_.resume();
    if (!step) return;
    step_ = *step;
    say(fmt::format("Resuming from step {}, after {} of {} epochs", step_, epochs_done(), flags_.epochs));
    if (progress_.global_batch != global_batch())
      say(fmt::format("A step now has {} samples, not {}", global_batch(), progress_.global_batch));
    for (auto& group : trainer_.optimizer->param_groups())
      group.options().set_lr(flags_.lr.value_or(group.options().get_lr()));
    fail_together(world_, [&] {
      if (world_.rank() == 0) folder_->keep_metrics_before(epochs_done());
    });
    if (epochs_done() > 0) publish(/*with_weights=*/trainer_.loader.position().consumed == 0);
  }

  int train_epoch() {
    const int64_t steps = trainer_.loader.size();
    ProgressBar bar(world_.rank() == 0, fmt::format("epoch {}/{}", epochs_done() + 1, flags_.epochs),
                    trainer_.loader.position().consumed / global_batch(), steps,
                    steps * (flags_.epochs - epochs_done() - 1),
                    std::min(global_batch(), task_.splits.train.size()));
    const Stopwatch watch;
    const double seconds_before = progress_.seconds;
    for (const auto& [inputs, targets] : trainer_.loader) {
      const at::Tensor loss = trainer_.step(inputs, targets);
      ++step_;
      if (trainer_.mesh.is_last_stage()) progress_.meter.add(loss, trainer_.step.outputs(), targets);
      progress_.seconds = seconds_before + watch.seconds();
      bar.advance(loss.item<double>());
      journal_->step(loss.item<double>(), trainer_.mesh.is_last_stage() ? targets.size(0) : 0);
      const int signal = stop_.agreed(world_);
      if (signal != 0 || (flags_.checkpoint_every > 0 && step_ % flags_.checkpoint_every == 0))
        checkpoints_.save(step_);
      if (signal != 0) return signal;
    }
    return 0;
  }

  struct Stopped {
    int signal;
  };

  // It may take longer than a run has to stop in, so it looks for a signal too, and then throws Stopped.
  Metrics validate() {
    const int64_t batch_size = task_.workload.eval_batch_size;
    const int64_t samples_a_step = batch_size * trainer_.mesh.data().size();
    ProgressBar bar(world_.rank() == 0, "validation", 0, (valid_.size() - 1) / samples_a_step + 1, 0,
                    samples_a_step);
    const auto after_batch = [&] {
      bar.advance();
      if (const int signal = stop_.agreed(world_)) throw Stopped{signal};
    };
    return evaluate(
        world_, trainer_.model, valid_, task_.workload.loss,
        {.batch_size = batch_size, .replay = trainer_.device.is_cpu(), .after_batch = after_batch});
  }

  // Returns the signal that stopped it, or 0.
  int finish_epoch() {
    Epoch epoch{.number = epochs_done()};
    try {
      epoch.valid = validate();
    } catch (const Stopped& stopped) {
      // As if it had come at the epoch's last step.
      trainer_.loader.seek({trainer_.loader.position().seed, epoch.number - 1, task_.splits.train.size()});
      checkpoints_.save(step_);
      return stopped.signal;
    }
    epoch.train = std::exchange(progress_.meter, {}).total(world_);
    epoch.samples_per_second = epoch.train.samples / std::exchange(progress_.seconds, 0);
    if (!std::isfinite(epoch.valid.loss))
      throw NonFiniteError("the validation loss is not finite: lower --lr");
    if (epoch.score() > progress_.best_score) {
      progress_.best_score = epoch.score();
      progress_.best_epoch = epoch.number;
    }
    progress_.last_metrics = epoch.json();
    journal_->add(epoch.figures());
    checkpoints_.save(step_);
    checkpoints_.wait();
    publish(/*with_weights=*/true);
    if (world_.rank() == 0) fmt::print("{}\n", flags_.json ? epoch.json() : epoch.text(flags_.epochs));
    std::fflush(stdout);
    return 0;
  }

  // The results of the last finished epoch.
  void publish(bool with_weights) const {
    if (with_weights) save(world_, trainer_.model, out_ / kLastWeights, task_.metadata);
    if (with_weights && progress_.best_epoch == epochs_done())
      save(world_, trainer_.model, out_ / kBestWeights, task_.metadata);
    fail_together(world_, [&] {
      if (world_.rank() == 0) folder_->append_metrics(progress_.last_metrics);
    });
  }

  StopSignal stop_;
  Group world_;
  const TrainFlags& flags_;
  const Task& task_;
  const std::optional<RunFolder>& folder_;
  std::filesystem::path out_;
  Trainer trainer_;
  data::Dataset valid_ = task_.splits.valid.to(trainer_.device);
  int64_t step_ = 0;
  Progress progress_;
  Checkpointer checkpoints_;
  std::optional<Journal> journal_;
};

}  // namespace

void train(const TrainFlags& flags) {
  // Before the ranks start, so that they share one copy, and bad input leaves no folder behind.
  const Task task = prepare(flags);
  check_layout(flags.layout, task, flags.nproc);
  if (flags.dry_run) return dry_run(flags, task);
  std::optional<RunFolder> folder;
  if (current_job().rank == 0) folder.emplace(flags.out, flags.model, flags.resume);

  // Shared with the ranks that are forked.
  void* signal = mmap(nullptr, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (signal == MAP_FAILED) throw std::bad_alloc();
  const std::atomic_ref stopped_by(*static_cast<int*>(signal));
  spawn(flags.nproc, [&](const Group& world) { stopped_by = Run(world, flags, task, folder).train(); });
  if (stopped_by != 0) std::exit(128 + stopped_by);  // no scheduler may take the run for finished
}

}  // namespace lockstep::cli
