#pragma once

#include <sys/resource.h>

#include <functional>
#include <memory>
#include <optional>
#include <tuple>

#include "launch/output.h"
#include "launch/plan.h"
#include "launch/signals.h"

namespace lockstep::launch {

/// The most workers that one supervisor starts.
inline constexpr int kMostWorkers = 4096;

struct WorkerSpec {
  int rank = 0;
  /// Runs in the new process, and returns its exit code unless it executes a program.
  std::function<int()> main;
  /// For standard output and standard error. With none, the worker writes straight to the launcher's.
  std::optional<std::array<Route, 2>> routes;
  /// Whether `main` changes no memory before it executes a program. It then needs no copy of the launcher's.
  bool only_executes = false;
};

struct Failure {
  int rank = 0;
  Blame blame = Blame::Failed;
  Clock::time_point time;
  /// As a shell reports it: 128 and the number, for a signal.
  int exit_code = 1;
  /// "was killed by SIGSEGV".
  std::string what;
  std::string last_lines;

  bool operator<(const Failure& other) const {
    return std::tie(blame, time) < std::tie(other.blame, other.time);
  }
};

struct SupervisorOptions {
  std::vector<int> stop_signals = kStopSignals;
  /// From telling workers to stop until killing them.
  std::chrono::milliseconds shutdown_timeout = std::chrono::seconds(30);
};

/// Starts one host's workers, carries their output, passes signals on, and stops them all when one fails.
///
/// It lives in the body of run_guarded(). Each worker leads a session, and signals go to its whole group.
class Supervisor {
 public:
  explicit Supervisor(SupervisorOptions options);
  ~Supervisor();

  /// Starts a set of workers, after the last set has ended.
  void start(const std::vector<WorkerSpec>& specs);
  /// Waits until something happens, `wake_fd` is readable or `limit` comes, and deals with it.
  void step(Clock::time_point limit = Clock::time_point::max(), int wake_fd = -1);
  /// Tells the workers to end, unless they have been told.
  void stop(int signal = SIGTERM);
  void kill();
  /// Passes on a signal that is only a notice.
  void notify(int signal);

  bool running() const { return running_; }
  /// The present set's failures, the likeliest cause first. Ending on the signal to stop is none.
  std::vector<Failure> failures() const;
  /// The first signal that asked this launcher to end, or 0.
  int stop_signal() const { return stop_signal_; }

  struct Notices {
    int count = 0;
    int signal = 0;
    Clock::time_point time = Clock::time_point::min();
  };
  /// How many notices were passed on, and the last.
  const Notices& notices() const { return notices_; }

  /// Prints a message of the launcher's own.
  void say(const std::string& message);

 private:
  struct Worker;

  void start(const WorkerSpec& spec);
  [[noreturn]] void become(const WorkerSpec& spec, const std::vector<Descriptor>& ends,
                           pid_t supervisor) const noexcept;
  void wait_for_event(Clock::time_point limit, int wake_fd);
  void read_signals(Clock::time_point now);
  void on_stop_signal(int signal, Clock::time_point now);
  void reap(pid_t which, Clock::time_point now);
  void advance(Clock::time_point now);
  Console& error_console() { return consoles_.back(); }

  SupervisorOptions options_;
  sigset_t relayed_;
  Descriptor signals_;
  rlimit workers_file_limit_{};
  /// One, if standard output and standard error lead to the same place.
  std::vector<Console> consoles_;
  std::vector<Worker> workers_;
  bool running_ = false;
  bool stopping_ = false;
  bool killed_ = false;
  Clock::time_point kill_time_ = Clock::time_point::max();
  int stop_signal_ = 0;
  Clock::time_point stop_signal_time_;
  Notices notices_;
};

}  // namespace lockstep::launch
