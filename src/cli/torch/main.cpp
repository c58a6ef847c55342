#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <thread>

#include "commands.h"
#include "lockstep/job.h"
#include "workloads.h"

namespace lockstep::cli {
namespace {

constexpr int kUsageError = 2;

// CLI11 alone would take "010" for 8, and let NaN pass a range.
template <class Number>
CLI::Validator between(Number least, Number most) {
  const auto check = [=](std::string& text) -> std::string {
    Number value{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size() || !(value >= least && value <= most)) {
      return fmt::format("{:?} is not a {}number from {} to {}", text,
                         std::is_integral_v<Number> ? "whole " : "", least, most);
    }
    text = fmt::to_string(value);
    return "";
  };
  return {check, ""};
}

void add_nproc(CLI::App& app, int& nproc, int alone = 1) {
  nproc = current_job().size > 1 ? current_job().size : alone;
  app.add_option(
         "--nproc", nproc,
         fmt::format("Ranks to start, which divide the cores (default: {}, or the launcher's)", alone))
      ->transform(between(alone, 1 << 20));
}

void add_device(CLI::App& app, std::string& device) {
  app.add_option("--device", device, "auto, cpu, cuda or cuda:N")->capture_default_str();
}

void add_precision(CLI::App& app, std::string& precision) {
  app.add_option("--precision", precision, "bf16 and fp16 run the forward pass under autocast")
      ->check(CLI::IsMember({"fp32", "bf16", "fp16"}))
      ->capture_default_str();
}

void add_image_size(CLI::App& app, std::optional<int64_t>& side, const std::string& otherwise) {
  app.add_option("--image-size", side, fmt::format("The side of a ResNet's input (default: {})", otherwise))
      ->transform(between(8, 4096));
}

void add_data(CLI::App& app, DataFlags& flags) {
  app.add_option("--data", flags.data,
                 "A data set's folder; mnist, fashion-mnist or cifar10; or a text file for gpt");
  app.add_option("--cache-mib", flags.cache_mib,
                 "Room for decoded images on each host (default: a quarter of its memory)")
      ->transform(between(0, INT32_MAX));
}

void add_layout(CLI::App& app, LayoutFlags& flags) {
  app.add_option("--shard", flags.shard,
                 "What the ranks divide: nothing, the optimizer's state, or the weights too")
      ->check(CLI::IsMember({"none", "optimizer", "full"}))
      ->capture_default_str();
  app.add_option("--shards", flags.shards,
                 "With --shard full, the ranks that share one copy (default: all of a stage)")
      ->transform(between(1, 1 << 20));
  app.add_option("--stages", flags.stages, "Stages of a pipeline")
      ->transform(between(1, 1 << 20))
      ->capture_default_str();
  app.add_option("--split", flags.split, "The parts of each stage, such as 5,3 (default: by their cost)")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->transform(between(1, 1 << 20));
  app.add_option("--micro-batches", flags.micro_batches,
                 "Pieces of a batch (default: twice the stages, if several)")
      ->transform(between(1, 1 << 16));
}

void add_training_layout(CLI::App& app, LayoutFlags& flags) {
  add_layout(app, flags);
  app.add_option("--schedule", flags.schedule, "The order of a pipeline's passes")
      ->check(CLI::IsMember({"1f1b", "gpipe"}))
      ->capture_default_str();
  app.add_flag("--recompute", flags.recompute, "Keep fewer activations, and run forward again in backward");
}

void add_batch_size(CLI::App& app, std::optional<int64_t>& size) {
  app.add_option("--batch-size", size, "Samples at a time on each rank of a stage (default: the model's)")
      ->transform(between(1, INT32_MAX));
}

void add_weights(CLI::App& app, std::string& weights) {
  app.add_option("--weights", weights,
                 "A safetensors file, a run's folder, or a name on the Hugging Face Hub")
      ->required();
}

void add_train(CLI::App& app, TrainFlags& flags) {
  CLI::App& command = *app.add_subcommand("train", "Train a built-in model on several ranks");
  command.add_option("model", flags.model, "One of " + workload_names())->required();
  add_data(command, flags);
  add_image_size(command, flags.image_size, "224, or that of images up to 64");
  command.add_flag("!--no-augment", flags.augment, "Train a ResNet without random crops and flips");
  command.add_option("--pretrained", flags.pretrained,
                     "A safetensors file, or a hub name such as timm/resnet18.a1_in1k");
  add_nproc(command, flags.nproc);
  command.add_option("--epochs", flags.epochs, "Passes over the data")
      ->transform(between(1, 1'000'000))
      ->capture_default_str();
  add_batch_size(command, flags.batch_size);
  command.add_option("--lr", flags.lr, "Learning rate (default: the model's)")
      ->transform(between(1e-30, 1e30));
  command.add_option("--seed", flags.seed, "Fixes the initial weights, the order of samples and dropout")
      ->transform(between<int64_t>(0, UINT32_MAX))
      ->capture_default_str();
  command.add_option("--out", flags.out, "Folder for the weights and metrics (default: a new one in runs/)");
  command.add_option("--checkpoint-every", flags.checkpoint_every, "Steps between checkpoints")
      ->transform(between(1, INT32_MAX));
  command.add_flag("--resume", flags.resume, "Go on from the checkpoint in --out, if it holds one");
  add_device(command, flags.layout.device);
  add_precision(command, flags.precision);
  add_training_layout(command, flags.layout);
  command.add_flag("--trace", flags.trace, "Write trace.json, a timeline of all ranks for Perfetto");
  command.add_flag("--dry-run", flags.dry_run, "Only print each rank's expected memory and traffic");
  command.add_flag("--json", flags.json, "Print each epoch as a line of JSON");
  command.callback([&] { train(flags); });
}

void add_eval(CLI::App& app, EvalFlags& flags) {
  CLI::App& command = *app.add_subcommand("eval", "Score saved weights on validation data");
  command.add_option("model", flags.model, "One of " + workload_names() + " (default: the file's)");
  add_weights(command, flags.weights);
  add_data(command, flags);
  add_image_size(command, flags.image_size, "as in training");
  add_nproc(command, flags.nproc);
  add_device(command, flags.layout.device);
  add_batch_size(command, flags.batch_size);
  add_layout(command, flags.layout);
  command.add_flag("--json", flags.json, "Print the result as JSON");
  command.callback([&] { eval(flags); });
}

void add_predict(CLI::App& app, PredictFlags& flags) {
  CLI::App& command = *app.add_subcommand("predict", "Classify image files");
  command
      .add_option("images", flags.arguments,
                  "JPEG or PNG files, or folders, after the model's name if the weights do not give it")
      ->required();
  add_weights(command, flags.weights);
  add_image_size(command, flags.image_size, "as in training, or 224");
  add_device(command, flags.device);
  command.add_option("--top", flags.top, "Classes to show")
      ->transform(between(1, INT32_MAX))
      ->capture_default_str();
  command.add_flag("--json", flags.json, "Print each result as a line of JSON");
  command.callback([&] { predict(flags); });
}

void add_bench_train(CLI::App& bench, BenchTrainFlags& flags) {
  CLI::App& command = *bench.add_subcommand("train", "Time steady training steps");
  command.add_option("workloads", flags.workloads, "Any of " + workload_names())->required();
  command.add_option("--data", flags.data, "The folder that holds mnist/ and cifar10/");
  add_nproc(command, flags.nproc);
  add_device(command, flags.layout.device);
  add_precision(command, flags.precision);
  add_batch_size(command, flags.batch_size);
  add_training_layout(command, flags.layout);
  command.add_option("--seconds", flags.seconds, "Time to spend on each workload")
      ->transform(between(0.001, 3600.0))
      ->capture_default_str();
  command.add_flag("--json", flags.json, "Print each result as a line of JSON");
  command.callback([&] { bench_train(flags); });
}

void add_bench_collectives(CLI::App& bench, BenchCollectiveFlags& flags) {
  for (const char* name : {"barrier", "broadcast", "reduce", "all-reduce", "gather", "scatter", "all-gather",
                           "reduce-scatter", "all-to-all", "send-recv"}) {
    CLI::App& command = *bench.add_subcommand(name, fmt::format("Time {} on float32 tensors", name));
    add_nproc(command, flags.nproc, 2);
    command
        .add_option("--bytes", flags.bytes, "Sizes of the larger tensor (default: six, from 4 B to 128 MiB)")
        ->transform(between<int64_t>(1, int64_t{1} << 36));
    command.add_flag("--shared", flags.shared, "Use tensors in shared memory");
    command.add_flag("--json", flags.json, "Print each result as a line of JSON");
    command.callback([&flags, name] {
      flags.operation = name;
      bench_collective(flags);
    });
  }
}

void run(int argc, char** argv) {
  CLI::App app("Distributed training for PyTorch models.", "lockstep");
  app.require_subcommand(1);
  TrainFlags train_flags;
  add_train(app, train_flags);
  EvalFlags eval_flags;
  add_eval(app, eval_flags);
  PredictFlags predict_flags;
  add_predict(app, predict_flags);
  CLI::App& bench = *app.add_subcommand("bench", "Time training steps or collectives")->require_subcommand(1);
  BenchTrainFlags bench_train_flags;
  add_bench_train(bench, bench_train_flags);
  BenchCollectiveFlags collective_flags;
  add_bench_collectives(bench, collective_flags);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    app.exit(help);
  } catch (const CLI::ParseError& error) {
    throw InputError(error.what());
  }
}

// Under a launcher, most errors strike every rank alike, or reach rank 0 through the group. The other ranks
// let rank 0 speak first, and the launcher ends them before they repeat it.
void report(std::string_view message, bool defer) {
  if (defer) std::this_thread::sleep_for(std::chrono::seconds(3));
  fmt::print(stderr, "lockstep: {}\n", message);
}

}  // namespace
}  // namespace lockstep::cli

int main(int argc, char** argv) {
  using namespace lockstep;
  bool defer = false;
  try {
    defer = current_job().rank != 0;
    cli::run(argc, argv);
    return 0;
  } catch (const InputError& error) {
    cli::report(error.what(), defer);
    return cli::kUsageError;
  } catch (const c10::Error& error) {
    cli::report(error.what_without_backtrace(), defer);
  } catch (const std::exception& error) {
    cli::report(error.what(), defer);
  }
  return 1;
}
