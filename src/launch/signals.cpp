#include "launch/signals.h"

#include <cstring>

#include "lockstep/error.h"

namespace lockstep::launch {
namespace {

bool is_ignored(int signal) {
  struct sigaction action = {};
  return sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

}  // namespace

std::string signal_name(int signal) {
  const char* name = sigabbrev_np(signal);
  return name != nullptr ? std::string("SIG") + name : "signal " + std::to_string(signal);
}

int parse_signal(const std::string& name) {
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGURG})
    if (signal_name(signal) == name || signal_name(signal) == "SIG" + name) return signal;
  throw InputError("'" + name +
                   "' is not a signal that can stop a job: use SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, "
                   "SIGUSR2, SIGALRM, SIGXCPU or SIGURG");
}

sigset_t relayed_signals(const std::vector<int>& stop_signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : stop_signals) sigaddset(&set, signal);
  for (const int signal : kNoticeSignals) sigaddset(&set, signal);
  sigaddset(&set, SIGTSTP);
  sigaddset(&set, SIGCONT);
  if (is_ignored(SIGHUP)) sigdelset(&set, SIGHUP);
  return set;
}

void reset_signals(const sigset_t& relayed) {
  for (int signal = 1; signal < NSIG; ++signal)
    if (sigismember(&relayed, signal) == 1 && is_ignored(signal)) std::signal(signal, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
}

}  // namespace lockstep::launch
