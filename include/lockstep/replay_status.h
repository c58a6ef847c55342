#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep {

/// What replay has done so far.
struct ReplayStatus {
  /// Calls that ran the model's code to record it, and then a compiled program.
  int64_t recorded = 0;
  /// Calls that ran a compiled program alone.
  int64_t repeated = 0;
  /// Calls that ran without replay.
  int64_t eager = 0;
  int64_t programs_compiled = 0;
  /// Why it was not faster. Each is also printed, once.
  std::vector<std::string> notes;
};

}  // namespace lockstep
