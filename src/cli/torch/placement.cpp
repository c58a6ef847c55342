#include "placement.h"

#include <fmt/format.h>
#include <unistd.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "lockstep/lockstep.h"

namespace lockstep::cli {
namespace {

// Under a launcher, --nproc may count only this host's.
int ranks_for(int nproc) { return current_job().size > 1 ? current_job().size : nproc; }

Layout layout_of(const LayoutFlags& flags, int ranks, int64_t batch_size) {
  const bool full = flags.shard == "full";
  if (flags.shards && !full) throw InputError("--shards is for --shard full");
  // Enough to keep the stages busy two thirds of the time, and no fewer samples at once than that takes.
  const int usual = flags.stages == 1 ? 1 : static_cast<int>(std::min<int64_t>(batch_size, 2 * flags.stages));
  return {.ranks = ranks,
          .shape = {flags.stages, full ? flags.shards.value_or(ranks / flags.stages) : 1},
          .pipeline = {flags.split, flags.micro_batches.value_or(usual),
                       flags.schedule == "gpipe" ? gpipe : one_f_one_b},
          .shard_optimizer = flags.shard != "none"};
}

// Those of one micro-batch.
std::vector<PartCost> costs_of(const Model& model, const Layout& layout, const data::Dataset& data,
                               int64_t batch_size) {
  const int64_t samples = std::min(batch_size, data.size()), parts = layout.pipeline.micro_batches;
  std::vector<int64_t> indices((samples + parts - 1) / parts);
  std::iota(indices.begin(), indices.end(), 0);
  return measure(model, data.batch(indices).inputs.to(model.parameters()[0].second.device()));
}

Model without_weights(const Task& task) {
  Model model = task.workload.build({task.splits.classes, drop_weights});
  drop_weights(model);
  return model;
}

int64_t resident_bytes() {
  int64_t mapped = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

std::string range_of(int first, int count) {
  return count == 1 ? fmt::to_string(first) : fmt::format("{}-{}", first, first + count - 1);
}

}  // namespace

std::optional<at::ScalarType> dtype_of(const std::string& precision) {
  if (precision == "fp32") return std::nullopt;
  return precision == "bf16" ? at::kBFloat16 : at::kHalf;
}

at::Device choose_device(const Group& world, const std::string& choice) {
  at::globalContext().setBenchmarkCuDNN(true);
  return pick_device(world, choice);
}

Model moved(const Model& model, at::Device device) {
  for (const auto& [name, tensor] : model.state()) {
    if (tensor.device() != device) tensor.set_data(tensor.detach().to(device));
  }
  return model;
}

bool is_plain(const LayoutFlags& flags) {
  return flags.shard != "full" && flags.stages == 1 && flags.micro_batches.value_or(1) == 1;
}

void check_layout(const LayoutFlags& flags, const Task& task, int nproc) {
  const int ranks = ranks_for(nproc);
  const Layout layout = layout_of(flags, ranks, task.workload.batch_size);
  try {
    layout.shape.replicas(ranks);
    if (flags.stages == 1 && flags.split.empty()) return;
    const Model model = without_weights(task);
    estimate(model, std::vector<PartCost>(model.parts().size()), layout);
  } catch (const InputError& error) {
    throw InputError(std::string("--") + error.what());  // each starts with the option's name
  }
}

void dry_run(const TrainFlags& flags, const Task& task) {
  const Job job = current_job();
  if (job.rank != 0) return;
  use_caching_allocator();
  const int64_t batch_size = task.workload.batch_size;
  Layout layout = layout_of(flags.layout, ranks_for(flags.nproc), batch_size);
  layout.shards_share_a_host = job.local_size == job.size || job.local_size % layout.shape.shards == 0;
  layout.moments = !task.workload.momentum ? 2 : *task.workload.momentum != 0;
  Model model = without_weights(task);
  std::vector<int>& split = layout.pipeline.split;
  if (split.empty())
    split = balance(costs_of(model, layout, task.splits.train, batch_size), layout.shape.stages);
  if (flags.layout.recompute) model = recomputed(model);
  const std::vector<PartCost> costs =
      (Autocast(dtype_of(flags.precision)), costs_of(model, layout, task.splits.train, batch_size));
  const std::vector<Footprint> stages = estimate(model, costs, layout);
  empty_cache();
  const int64_t program = resident_bytes();

  const auto mib = [](int64_t bytes) { return fmt::format("{:.1f}", bytes / double{1 << 20}); };
  const auto row = [&](const auto&... cells) {
    if (!flags.json) fmt::print("{:<8}{:<7}{:>9}{:>11}{:>11}{:>9}{:>13}{:>9}{:>16}\n", cells...);
  };
  const int each_stage = layout.ranks / layout.shape.stages;
  if (!flags.json) {
    fmt::print("ranks {} = stages {} x replicas {} x shards {}, micro-batches {}. MiB for each rank:\n",
               layout.ranks, layout.shape.stages, layout.shape.replicas(layout.ranks), layout.shape.shards,
               layout.pipeline.micro_batches);
  }
  row("ranks", "parts", "weights", "gradients", "optimizer", "buffers", "activations", "memory",
      "traffic a step");
  for (int stage = 0, part = 0; stage < layout.shape.stages; part += split[stage++]) {
    const Footprint& own = stages[stage];
    row(range_of(stage * each_stage, each_stage), range_of(part, split[stage]), mib(own.weights),
        mib(own.gradients), mib(own.optimizer), mib(own.buffers), mib(own.activations), mib(own.memory()),
        mib(own.traffic));
    for (int rank = stage * each_stage; flags.json && rank < (stage + 1) * each_stage; ++rank) {
      const nlohmann::ordered_json line = {{"rank", rank},
                                           {"stage", stage},
                                           {"parts", split[stage]},
                                           {"weights", own.weights},
                                           {"gradients", own.gradients},
                                           {"optimizer", own.optimizer},
                                           {"buffers", own.buffers},
                                           {"activations", own.activations},
                                           {"memory", own.memory()},
                                           {"traffic", own.traffic},
                                           {"program", program}};
      fmt::print("{}\n", line.dump());
    }
  }
  if (!flags.json) fmt::print("The program and its data take {} MiB more on each host.\n", mib(program));
}

Placement::Placement(const Group& world, const Model& whole, const LayoutFlags& flags,
                     const data::Dataset& data, int64_t batch_size)
    : mesh(world, layout_of(flags, world.size(), batch_size).shape),
      model(flags.recompute ? recomputed(whole) : whole) {
  if (is_plain(flags)) return;
  Layout layout = layout_of(flags, world.size(), batch_size);
  if (flags.stages == 1 && layout.pipeline.micro_batches == 1) {
    model = FullyShardedDataParallel(mesh, model);
    return;
  }
  if (flags.stages > 1 && flags.split.empty())
    layout.pipeline.split = balance(costs_of(whole, layout, data, batch_size), flags.stages);
  model = Pipeline(mesh, model, layout.pipeline);
}

}  // namespace lockstep::cli
