#pragma once

#include <chrono>
#include <functional>

#include "lockstep/group.h"

namespace lockstep {

struct SpawnOptions {
  GroupOptions group;
  /// How long ranks may take to end after a signal or another rank's failure, before they are killed.
  std::chrono::milliseconds shutdown_timeout = std::chrono::seconds(30);
};

/// Runs `function` on `size` ranks of this host, and returns when all have.
///
/// The ranks are forked: they see the caller's data at no cost, write to its standard streams, and change
/// nothing in its memory. Call this before any use of CUDA, which does not survive a fork.
///
/// If a rank throws or dies, the others are stopped, and the first failure is thrown here as an Error, an
/// InputError or a CommError. SIGINT, SIGTERM, SIGHUP and SIGQUIT go to every rank, and take effect in the
/// caller once the ranks have ended; if it survives that, it gets an Error. SIGUSR1 and SIGUSR2 are only
/// passed on.
///
/// In a rank of a launcher's job, nothing is forked: `function` runs here, on the job's group. Then `size`
/// must be the job's number of ranks, in all or on this host.
void spawn(int size, const std::function<void(Group)>& function, const SpawnOptions& options = {});

}  // namespace lockstep
