#pragma once

#include <chrono>
#include <span>

#include "replay/schedule.h"

namespace lockstep::replay {

/// The scratch that each thread of a stage needs for a node.
size_t scratch_for(const Node& node, const Stage& stage);

/// Adds the time that `work` takes to a node's, unless `seconds` is empty.
template <class Work>
void timed(std::span<double> seconds, size_t node, const Work& work) {
  if (seconds.empty()) return work();
  const auto start = std::chrono::steady_clock::now();
  work();
  seconds[node] += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// Runs a stage of kernels, given each buffer's address.
void run_slices(const Graph& graph, const Stage& stage, std::span<std::byte* const> addresses,
                std::span<double> seconds);

}  // namespace lockstep::replay
