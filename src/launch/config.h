#pragma once

#include <optional>
#include <set>

#include "cluster/network.h"
#include "cluster/topology.h"
#include "launch/coordinator.h"
#include "launch/supervisor.h"

namespace lockstep::launch {

/// A choice of streams for each local rank: 1 is standard output, 2 standard error and 3 both.
struct StreamChoice {
  int all = 0;
  std::map<int, int> by_rank;

  bool has(int local_rank, int fd) const {
    const auto found = by_rank.find(local_rank);
    return ((found == by_rank.end() ? all : found->second) & fd) != 0;
  }
  bool any() const { return all != 0 || !by_rank.empty(); }
};

struct WorkerConfig {
  /// The path of a program, and its arguments.
  std::vector<std::string> command;
  int count = 1;
  std::string role = "default";
  cluster::Binding binding = cluster::Binding::None;
  /// Show each worker only its own GPU, and call it local rank 0.
  bool virtual_local_rank = false;

  std::string log_dir;
  StreamChoice redirects, tee;
  /// The local ranks whose output is shown. Empty: all.
  std::set<int> shown_ranks;
};

struct RendezvousConfig {
  /// Where the store is. For a job on one host, port 0 takes any free one.
  cluster::Endpoint endpoint = {cluster::kLoopback, 0};
  /// Whether this host serves the store. If not given, it does if it has the address and the port is free.
  std::optional<bool> is_host;
  int node_rank = -1;
  /// This host's name or address for its peers, if the user gave one.
  std::string local_address;
  Terms terms;
  std::chrono::milliseconds connect_timeout = std::chrono::seconds(60);
  std::chrono::milliseconds heartbeat = std::chrono::seconds(5);
  /// How often a host looks for a new plan while workers run.
  std::chrono::milliseconds poll = std::chrono::milliseconds(100);
};

/// All that `lockstep run` was told.
struct RunConfig {
  std::string id = "none";
  JobRules rules;
  RendezvousConfig rendezvous;
  WorkerConfig workers;
  SupervisorOptions supervisor;

  bool is_one_host() const { return rules.max_hosts == 1; }
};

}  // namespace lockstep::launch
