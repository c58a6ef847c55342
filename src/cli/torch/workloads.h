#pragma once

#include <filesystem>
#include <string>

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
  optim::SGDOptions optimizer;
  Loss loss = cross_entropy;
};

/// Throws an InputError for an unknown name.
const Workload& workload_named(const std::string& name);
std::string workload_names();

}  // namespace lockstep::cli
