#pragma once

#include <array>
#include <csignal>

#include "lockstep/group.h"

namespace lockstep {

/// While it lives, SIGTERM, SIGUSR1 and SIGINT do not end the process. They ask all ranks to stop at one
/// step, even if only one rank got the signal.
///
///     StopSignal stop;
///     while (!stop.agreed(world)) train_one_step();
///     save();
class StopSignal {
 public:
  StopSignal();
  ~StopSignal();
  StopSignal(const StopSignal&) = delete;
  StopSignal& operator=(const StopSignal&) = delete;

  /// The signal that this rank has got, or 0.
  int received() const;
  /// A signal that some rank has got, or 0: the same on every rank. Collective.
  int agreed(const Group& group) const;

 private:
  static constexpr std::array kSignals = {SIGTERM, SIGUSR1, SIGINT};
  std::array<struct sigaction, kSignals.size()> previous_{};
};

}  // namespace lockstep
