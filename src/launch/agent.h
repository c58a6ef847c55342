#pragma once

#include "launch/config.h"

namespace lockstep::launch {

/// A name that no other job or host has.
std::string unique_id();

/// Plays this host's part in a job until it ends, and returns the exit code. For the body of run_guarded().
int run_agent(const RunConfig& config);

}  // namespace lockstep::launch
