#pragma once

#include <array>
#include <csignal>
#include <string>
#include <vector>

namespace lockstep::launch {

/// Signals that end a job, unless the user names others.
inline const std::vector<int> kStopSignals = {SIGTERM, SIGINT, SIGHUP, SIGQUIT};
/// Signals that announce something, such as preemption. Workers decide what follows.
inline constexpr std::array kNoticeSignals = {SIGUSR1, SIGUSR2};

/// "SIGSEGV".
std::string signal_name(int signal);

/// The number of "SIGTERM" or "TERM". Throws an InputError unless a launcher can pass that signal on.
int parse_signal(const std::string& name);

/// The signals that a launcher passes on: `stop_signals`, the notices, and those of Ctrl-Z and `fg`. It
/// leaves out SIGHUP under nohup.
sigset_t relayed_signals(const std::vector<int>& stop_signals);

/// Gives a new worker the default action for `relayed` signals that were ignored, and blocks none.
void reset_signals(const sigset_t& relayed);

}  // namespace lockstep::launch
