#include "launch/supervisor.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>

#include "launch/guard.h"

namespace lockstep::launch {
namespace {

using namespace std::chrono_literals;

constexpr auto kNever = Clock::time_point::max();
/// One signal may arrive by several paths, as when a scheduler sends it to every process of a job.
constexpr auto kEcho = 500ms;
/// A worker that has printed a traceback closes its connections well before it exits, so a peer may fail
/// and exit sooner. For this long it is left to end by itself, and then it counts from its traceback.
constexpr auto kDyingTime = 3s;
/// How long the children of workers that have all succeeded get to finish, such as a `tee`.
constexpr auto kLingerTime = 2s;

bool is_same_file(int a, int b) {
  struct stat first = {}, second = {};
  return fstat(a, &first) == 0 && fstat(b, &second) == 0 && first.st_dev == second.st_dev &&
         first.st_ino == second.st_ino;
}

}  // namespace

struct Supervisor::Worker {
  int rank = 0;
  pid_t pid = 0;
  std::vector<std::unique_ptr<Stream>> streams;
  bool alive = true;
  /// Whether its process group has members. The group of a shell script outlasts the shell.
  bool has_group = true;
  /// The signal that tells it to stop, and when that is to be sent.
  int stop_signal = 0;
  Clock::time_point stop_time = kNever;
  bool told = false, killed = false;
  std::optional<Failure> failure;

  void send(int signal) {
    // A worker that was just forked has yet to make its group.
    if (has_group && ::kill(-pid, signal) != 0) has_group = alive && ::kill(pid, signal) == 0;
  }

  void tell_to_stop(int signal) {
    stop_signal = signal;
    stop_time = kNever;
    told = true;
    send(signal);
    send(SIGCONT);
  }

  Clock::time_point last_traceback() const {
    return streams.empty() ? Clock::time_point::min() : streams.back()->last_traceback();
  }

  void on_exit(int status, Clock::time_point now) {
    alive = false;
    const int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    const int code = signal != 0 ? 128 + signal : WEXITSTATUS(status);
    if (code == 0 || (told && code == 128 + stop_signal)) return;
    // An uncaught C++ exception, which a peer's death may cause, ends in SIGABRT.
    const bool crashed = signal != 0 && signal != SIGABRT;
    failure = {.rank = rank,
               .blame = told      ? Blame::Provoked
                        : crashed ? Blame::Crashed
                                  : Blame::Failed,
               .time = !crashed && last_traceback() > now - 2 * kDyingTime ? last_traceback() : now,
               .exit_code = code,
               .what = signal != 0 ? "was killed by " + signal_name(signal)
                                   : "exited with code " + std::to_string(code)};
    if (killed) failure->what = "did not stop in time, and was killed";
  }
};

Supervisor::Supervisor(SupervisorOptions options)
    : options_(std::move(options)), relayed_(relayed_signals(options_.stop_signals)) {
  sigset_t watched = relayed_;
  sigaddset(&watched, SIGCHLD);
  signals_ = Descriptor(checked(signalfd(-1, &watched, SFD_CLOEXEC | SFD_NONBLOCK), "watch for signals"));
  sigaddset(&watched, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &watched, nullptr);

  getrlimit(RLIMIT_NOFILE, &workers_file_limit_);
  const rlimit raised = {workers_file_limit_.rlim_max, workers_file_limit_.rlim_max};
  setrlimit(RLIMIT_NOFILE, &raised);

  consoles_.emplace_back(STDOUT_FILENO);
  if (!is_same_file(STDOUT_FILENO, STDERR_FILENO)) consoles_.emplace_back(STDERR_FILENO);
}

Supervisor::~Supervisor() {
  kill();
  kill_descendants();
  running_ = false;
  for (Worker& worker : workers_) worker.has_group = false;
  while (stop_signal_ == 0 && std::ranges::any_of(consoles_, &Console::queued)) step();
  for (auto& console : consoles_) console.flush(1s);
}

void Supervisor::start(const std::vector<WorkerSpec>& specs) {
  workers_.clear();
  workers_.reserve(specs.size());
  running_ = true;
  stopping_ = killed_ = false;
  kill_time_ = kNever;
  for (const auto& spec : specs) start(spec);
}

void Supervisor::start(const WorkerSpec& spec) {
  Worker worker = {.rank = spec.rank};
  std::vector<Descriptor> ends;
  if (spec.routes) {
    worker.streams.push_back(std::make_unique<Stream>(consoles_.front(), spec.routes->front()));
    worker.streams.push_back(std::make_unique<Stream>(error_console(), spec.routes->back()));
    for (const auto& stream : worker.streams) ends.push_back(stream->take_workers_end());
  }
  const pid_t supervisor = getpid();
  // NOLINTNEXTLINE(bugprone-unsafe-functions): posix_spawn cannot set a parent-death signal.
  const pid_t pid = spec.only_executes ? vfork() : fork();
  if (pid == 0) become(spec, ends, supervisor);
  if (pid < 0) throw_system_error("start a process for rank " + std::to_string(spec.rank));
  worker.pid = pid;
  workers_.push_back(std::move(worker));
}

void Supervisor::become(const WorkerSpec& spec, const std::vector<Descriptor>& ends,
                        pid_t supervisor) const noexcept {
  setsid();
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != supervisor) _exit(1);
  for (size_t i = 0; i < ends.size(); ++i) dup2(ends[i].get(), STDOUT_FILENO + int(i));
  close(signals_.get());
  setrlimit(RLIMIT_NOFILE, &workers_file_limit_);
  reset_signals(relayed_);
  _exit(spec.main());
}

void Supervisor::step(Clock::time_point limit, int wake_fd) {
  wait_for_event(limit, wake_fd);
  advance(Clock::now());
  for (auto& console : consoles_) {
    console.flush();
    if (console.is_closed() && stop_signal_ == 0) {
      stop_signal_ = SIGPIPE;
      stop();
    }
  }
}

void Supervisor::wait_for_event(Clock::time_point limit, int wake_fd) {
  std::vector<pollfd> watched;
  std::vector<Stream*> streams;
  limit = std::min(limit, kill_time_);
  for (const Worker& worker : workers_) {
    limit = std::min(limit, worker.stop_time);
    for (const auto& stream : worker.streams) {
      streams.push_back(stream.get());
      watched.push_back({stream->fd_to_poll(), POLLIN});
      limit = std::min(limit, stream->due());
    }
  }
  for (const auto& console : consoles_)
    watched.push_back({console.queued() > 0 ? console.fd() : -1, POLLOUT});
  watched.push_back({wake_fd, POLLIN});
  watched.push_back({signals_.get(), POLLIN});
  const auto wait = std::chrono::ceil<std::chrono::milliseconds>(limit - Clock::now());
  poll(watched.data(), watched.size(), int(std::clamp(wait, 0ms, 1000ms).count()));

  const auto now = Clock::now();
  for (size_t i = 0; i < streams.size(); ++i)
    if (watched[i].revents != 0 || streams[i]->due() <= now) streams[i]->pump(now);
  if (watched.back().revents != 0) read_signals(now);
}

void Supervisor::read_signals(Clock::time_point now) {
  for (signalfd_siginfo info; read(signals_.get(), &info, sizeof info) > 0;) {
    const int signal = int(info.ssi_signo);
    if (signal == SIGCHLD) {
      // Signals for several deaths merge into the first one's.
      reap(pid_t(info.ssi_pid), now);
      reap(-1, now + 1ns);
    } else if (signal == SIGTSTP || signal == SIGCONT) {
      for (Worker& worker : workers_) worker.send(signal == SIGTSTP ? SIGSTOP : SIGCONT);
    } else if (std::ranges::count(options_.stop_signals, signal) > 0) {
      on_stop_signal(signal, now);
    } else {
      notify(signal);
    }
  }
}

void Supervisor::on_stop_signal(int signal, Clock::time_point now) {
  if (stop_signal_ == 0) {
    stop_signal_ = signal;
    stop_signal_time_ = now;
    stop(signal);
  } else if (signal == SIGINT && now > stop_signal_time_ + kEcho) {
    kill();
  }
}

void Supervisor::reap(pid_t which, Clock::time_point now) {
  int status = 0;
  for (pid_t pid = 0; (pid = waitpid(which, &status, WNOHANG)) > 0;) {
    const auto worker = std::ranges::find_if(workers_, [&](auto& w) { return w.alive && w.pid == pid; });
    if (worker != workers_.end()) worker->on_exit(status, now);
  }
}

void Supervisor::advance(Clock::time_point now) {
  if (!running_) return;
  if (std::ranges::any_of(workers_, [](const Worker& worker) { return worker.failure.has_value(); })) stop();
  for (Worker& worker : workers_) {
    if (worker.stop_time <= now || (!worker.alive && worker.stop_time != kNever))
      worker.tell_to_stop(worker.stop_signal);
    if (!worker.alive) worker.send(0);
  }
  const bool any_alive = std::ranges::any_of(workers_, &Worker::alive);
  if (!any_alive && !stopping_) kill_time_ = std::min(kill_time_, now + kLingerTime);
  const bool overdue = kill_time_ <= now;
  if (overdue && any_alive) kill();
  if (any_alive || (!overdue && !killed_ && std::ranges::any_of(workers_, &Worker::has_group))) return;

  kill();
  kill_descendants();
  for (Worker& worker : workers_) {
    worker.has_group = false;
    for (const auto& stream : worker.streams) stream->finish();
  }
  running_ = false;
}

void Supervisor::stop(int signal) {
  if (!running_ || stopping_) return;
  const auto now = Clock::now();
  reap(-1, now);
  stopping_ = true;
  kill_time_ = now + options_.shutdown_timeout;
  for (Worker& worker : workers_) {
    if (worker.alive && stop_signal_ == 0 && worker.last_traceback() > now - kDyingTime) {
      worker.stop_signal = signal;
      worker.stop_time = worker.last_traceback() + kDyingTime;
      kill_time_ = std::max(kill_time_, worker.stop_time + options_.shutdown_timeout);
    } else {
      worker.tell_to_stop(signal);
    }
  }
  advance(now);
}

void Supervisor::kill() {
  stopping_ = killed_ = true;
  kill_time_ = kNever;
  for (Worker& worker : workers_) {
    worker.told = worker.killed = true;
    worker.stop_time = kNever;
    worker.send(SIGKILL);
  }
}

void Supervisor::notify(int signal) {
  const auto now = Clock::now();
  if (signal == notices_.signal && now < notices_.time + kEcho) return;
  notices_ = {notices_.count + 1, signal, now};
  for (Worker& worker : workers_) worker.send(signal);
}

std::vector<Failure> Supervisor::failures() const {
  std::vector<Failure> failures;
  for (const Worker& worker : workers_) {
    if (!worker.failure) continue;
    failures.push_back(*worker.failure);
    // Standard error if it has anything, and else standard output.
    for (const auto& stream : worker.streams)
      if (auto tail = stream->tail(); !tail.empty()) failures.back().last_lines = std::move(tail);
  }
  std::stable_sort(failures.begin(), failures.end());
  return failures;
}

void Supervisor::say(const std::string& message) {
  error_console().add(this, "", "lockstep: " + message + "\n");
  error_console().flush();
}

}  // namespace lockstep::launch
