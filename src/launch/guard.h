#pragma once

#include <functional>
#include <vector>

namespace lockstep::launch {

/// Runs `body` in a child process that no descendant outlives, and returns its exit code.
///
/// A process that is killed cannot clean up, so a job needs two. The caller keeps the process id that the
/// user knows, and only relays signals. The child has a session of its own, which signals to the caller's
/// group miss, and adopts every orphan below it. When the caller dies, the child kills them all.
///
/// `body` starts with the relayed signals blocked, and must not throw.
int run_guarded(const std::vector<int>& stop_signals, const std::function<int()>& body);

/// Kills and reaps this process's children, and those that it adopts as a result. Safe in a signal handler.
void kill_descendants();

}  // namespace lockstep::launch
