#pragma once

namespace lockstep {

/// Locks a file that is open for writing, until every copy of the descriptor is closed, as a kill does too.
/// Returns false if another process holds it for longer than a killed job takes to die. A file system that
/// has no locks grants them all.
[[nodiscard]] bool lock_file(int descriptor);

}  // namespace lockstep
