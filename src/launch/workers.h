#pragma once

#include <filesystem>

#include "launch/config.h"

namespace lockstep::launch {

/// Turns a plan into this host's workers: their command lines, variables, cores and log files.
class Workers {
 public:
  /// Creates the folder for logs, if one is needed.
  explicit Workers(const RunConfig& config);

  const std::filesystem::path& log_folder() const { return log_folder_; }

  /// The workers of the member with this `index`, who meet at `store`.
  std::vector<WorkerSpec> specs(const Plan& plan, size_t index, const cluster::Endpoint& store) const;

 private:
  using Variables = std::map<std::string, std::string>;

  Variables shared_variables(const Plan& plan, size_t index, const cluster::Endpoint& store) const;
  std::array<Route, 2> routes(int rank, int local_rank, const std::filesystem::path& folder) const;

  const RunConfig& config_;
  std::vector<cluster::Placement> placements_;
  std::vector<std::string> gpus_;
  std::filesystem::path log_folder_;
};

}  // namespace lockstep::launch
