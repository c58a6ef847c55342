#include "launch/guard.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <map>

#include "launch/signals.h"
#include "lockstep/error.h"
#include "support/descriptor.h"

namespace lockstep::launch {
namespace {

std::atomic<pid_t> relay_target = 0;

void relay(int signal) {
  const int saved = errno;
  if (const pid_t target = relay_target) kill(target, signal);
  if (signal == SIGTSTP) raise(SIGSTOP);
  errno = saved;
}

/// While it lives, signals in a set go on to another process.
class Relay {
 public:
  Relay(const sigset_t& signals, pid_t target) {
    relay_target = target;
    struct sigaction action = {};
    action.sa_handler = relay;
    action.sa_flags = SA_RESTART;
    for (int signal = 1; signal < NSIG; ++signal)
      if (sigismember(&signals, signal) == 1) sigaction(signal, &action, &previous_[signal]);
  }
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  ~Relay() {
    for (const auto& [signal, action] : previous_) sigaction(signal, &action, nullptr);
    relay_target = 0;
  }

 private:
  std::map<int, struct sigaction> previous_;
};

[[noreturn]] void end_all(int) {
  kill_descendants();
  _exit(1);
}

[[noreturn]] void be_guard(pid_t parent, const std::function<int()>& body) noexcept {
  setsid();
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  // A handler acts wherever the body is stuck. The signal follows the parent's thread, which waits for us.
  std::signal(SIGRTMAX, end_all);
  prctl(PR_SET_PDEATHSIG, SIGRTMAX);
  if (getppid() != parent) _exit(1);
  const int code = body();
  kill_descendants();
  _exit(code);
}

}  // namespace

int run_guarded(const std::vector<int>& stop_signals, const std::function<int()>& body) {
  static std::atomic<pid_t> busy_process = 0;
  const pid_t parent = getpid();
  if (busy_process.exchange(parent) == parent)
    throw InputError("this process is already running ranks: start one job at a time");

  // An ignored SIGCHLD, which a program inherits, makes the kernel discard exit codes.
  struct sigaction on_child = {};
  sigaction(SIGCHLD, nullptr, &on_child);
  if (on_child.sa_handler == SIG_IGN) std::signal(SIGCHLD, SIG_DFL);
  const sigset_t relayed = relayed_signals(stop_signals);
  sigset_t mask;
  pthread_sigmask(SIG_BLOCK, &relayed, &mask);
  std::fflush(nullptr);
  pid_t child = fork();
  if (child == 0) be_guard(parent, body);

  int status = 0;
  if (child > 0) {
    const Relay relaying(relayed, child);
    pthread_sigmask(SIG_UNBLOCK, &relayed, nullptr);
    child = TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  }
  pthread_sigmask(SIG_SETMASK, &mask, nullptr);
  sigaction(SIGCHLD, &on_child, nullptr);
  busy_process = 0;
  checked(child, "run the supervisor's process");
  if (WIFSIGNALED(status)) throw Error("the supervisor was killed by " + signal_name(WTERMSIG(status)));
  return WEXITSTATUS(status);
}

void kill_descendants() {
  // The main thread is the one that forks, and the one that the kernel gives orphans to.
  char path[64] = "";
  fmt::format_to(path, "/proc/self/task/{}/children", getpid());
  for (bool killed = true; killed;) {
    const Descriptor list(open(path, O_RDONLY | O_CLOEXEC));
    char text[4096];
    const ssize_t length = read(list.get(), text, sizeof text);
    pid_t children[sizeof text / 2];
    size_t count = 0;
    pid_t pid = 0;
    for (ssize_t i = 0; i < length; ++i) {
      if (text[i] != ' ') {
        pid = pid * 10 + (text[i] - '0');
      } else if (const pid_t child = std::exchange(pid, 0); kill(child, SIGKILL) == 0) {
        children[count++] = child;
      }
    }
    for (size_t i = 0; i < count; ++i) TEMP_FAILURE_RETRY(waitpid(children[i], nullptr, 0));
    killed = count > 0;
  }
}

}  // namespace lockstep::launch
