#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "commands.h"
#include "lockstep/data.h"
#include "lockstep/model.h"
#include "lockstep/optim.h"

namespace lockstep::cli {

/// A built-in model with its recipe. bench/peers/workloads.py has the same in PyTorch.
struct Workload {
  std::string name;
  /// Draws the weights from the default generator.
  Model (*build)();
  std::function<data::Splits(const std::filesystem::path& folder)> open;
  /// Its folder within a benchmark's data.
  std::string dataset;
  /// For each rank.
  int64_t batch_size;
  double lr, momentum = 0;
  Loss loss = cross_entropy;
  int64_t eval_batch_size = 256;
};

/// A workload with its data.
struct Task {
  Workload workload;
  data::Splits splits;
  /// For the header of a weights file: all that `eval` and `predict` need to know beside the tensors.
  std::map<std::string, std::string> metadata;

  /// Draws the weights from the default generator, and loads those that are pretrained.
  Model build() const;
  std::unique_ptr<optim::Optimizer> optimizer(const Model& model) const;
};

/// Call this before the ranks are forked, so that they share its data. Under a launcher it is collective.
Task prepare(const TrainFlags& flags);

/// Throws an InputError for an unknown name.
const Workload& workload_named(const std::string& name);
std::string workload_names();

}  // namespace lockstep::cli
