#include "lockstep/spawn.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <iostream>

#include "cluster/environment.h"
#include "cluster/topology.h"
#include "launch/guard.h"
#include "launch/store.h"
#include "launch/supervisor.h"
#include "launch/tcp_store.h"
#include "lockstep/init.h"

namespace lockstep {
namespace {

using launch::Blame;
using launch::Clock;
namespace env = cluster::env;

/// An exception on its way to another process.
struct Report {
  enum Kind { None, Other, Input, Comm };

  std::atomic<Kind> kind;
  Clock::time_point time;
  char message[(64 << 10) - 16];

  void write(Kind new_kind, std::string_view text) {
    if (kind != None) return;
    time = Clock::now();
    text.copy(message, sizeof message - 1);
    kind = new_kind;
  }

  /// Records the exception that is being handled. Only Lockstep's own say whom they concern.
  void write_current(const std::string& whose) {
    try {
      throw;
    } catch (const InputError& error) {
      write(Input, error.what());
    } catch (const CommError& error) {
      write(Comm, error.what());
    } catch (const Error& error) {
      write(Other, error.what());
    } catch (const std::exception& error) {
      write(Other, whose + ": " + launch::message_of(error));
    } catch (...) {
      write(Other, whose + " threw something that is not a std::exception");
    }
  }

  void rethrow() const {
    if (kind == Input) throw InputError(message);
    if (kind == Comm) throw CommError(message);
    if (kind == Other) throw Error(message);
  }
};

/// A report for each rank and one for the job, in memory that forked processes share.
class Reports {
 public:
  explicit Reports(int ranks) : ranks_(ranks) {
    void* memory = mmap(nullptr, bytes(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw_system_error("map memory for the ranks' errors");
    reports_ = static_cast<Report*>(memory);
  }
  Reports(const Reports&) = delete;
  Reports& operator=(const Reports&) = delete;
  ~Reports() { munmap(reports_, bytes()); }

  int ranks() const { return ranks_; }
  Report& of_rank(int rank) const { return reports_[rank]; }
  Report& of_job() const { return reports_[ranks_]; }

 private:
  size_t bytes() const { return (ranks_ + 1) * sizeof(Report); }

  int ranks_;
  Report* reports_;
};

/// Gives the job's report the failure that caused the others. A CommError is a cause only if nothing else is,
/// and none at all once the user has told the ranks to end.
void report_first_failure(const launch::Supervisor& supervisor, const Reports& reports) {
  std::vector<launch::Failure> failures = supervisor.failures();
  std::erase_if(failures,
                [&](const auto& failure) { return reports.of_rank(failure.rank).kind != Report::None; });
  for (int rank = 0; rank < reports.ranks(); ++rank) {
    const Report& report = reports.of_rank(rank);
    if (report.kind == Report::None || (report.kind == Report::Comm && supervisor.stop_signal() != 0))
      continue;
    failures.push_back({rank, report.kind == Report::Comm ? Blame::Provoked : Blame::Failed, report.time});
  }
  if (failures.empty()) return;
  const auto& first = *std::min_element(failures.begin(), failures.end());
  if (const Report& report = reports.of_rank(first.rank); report.kind != Report::None) {
    reports.of_job().write(report.kind, report.message);
  } else {
    reports.of_job().write(Report::Other, fmt::format("rank {} {}", first.rank, first.what));
  }
}

void set_variables(int rank, int size, uint16_t port, int threads) {
  for (const auto& [name, number] : {std::pair(env::kRank, rank),
                                     {env::kLocalRank, rank},
                                     {env::kWorldSize, size},
                                     {env::kLocalWorldSize, size},
                                     {env::kMasterPort, port}})
    setenv(name, std::to_string(number).c_str(), 1);
  setenv(env::kMasterAddr, cluster::kLoopback, 1);
  setenv(env::kUseAgentStore, "True", 1);
  if (!env::get(env::kThreads)) setenv(env::kThreads, std::to_string(threads).c_str(), 1);
}

int be_rank(int rank, const std::function<void(Group)>& function, const GroupOptions& options,
            Report& report) {
  // Whole lines reach a shared file or pipe in one piece.
  static char line[PIPE_BUF];
  std::setvbuf(stdout, line, _IOLBF, sizeof line);
  // It outlives the handler, so that this rank's error is on record before its peers see it leave.
  std::optional<Group> world;
  try {
    world = init(options);
    function(*world);
  } catch (...) {
    report.write_current(fmt::format("rank {}", rank));
  }
  std::cout.flush();
  std::fflush(nullptr);
  if (report.kind != Report::None && world) world->abort(report.message);
  return report.kind == Report::None ? 0 : 1;
}

/// Returns the signal that stopped the job, or 0.
int supervise(const std::function<void(Group)>& function, const SpawnOptions& options,
              const Reports& reports) {
  const int size = reports.ranks();
  const int threads = cluster::read_topology().threads_each(size);
  launch::Supervisor supervisor({.shutdown_timeout = options.shutdown_timeout});
  auto listener = cluster::listen_on(cluster::kLoopback, 0);
  std::vector<launch::WorkerSpec> ranks(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks[rank] = {rank, [&, rank] {
                     listener.socket = {};
                     set_variables(rank, size, listener.endpoint.port, threads);
                     return be_rank(rank, function, options.group, reports.of_rank(rank));
                   }};
  }
  supervisor.start(ranks);
  // The store has threads, so it starts after the last fork.
  const auto& torch = *launch::lockstep_torch_module();
  torch.silence();
  const auto store = torch.serve(listener);
  while (supervisor.running()) supervisor.step();
  report_first_failure(supervisor, reports);
  return supervisor.stop_signal();
}

/// A forked process inherits OpenMP's record of its threads but not the threads, and would wait for them.
void release_openmp_threads() {
  constexpr int kSoftPause = 1;
  if (void* pause = dlsym(RTLD_DEFAULT, "omp_pause_resource_all"))
    reinterpret_cast<int (*)(int)>(pause)(kSoftPause);
}

void join_job(const Job& job, int size, const std::function<void(Group)>& function,
              const GroupOptions& options) {
  if (size != job.size && size != job.local_size)
    throw InputError(
        fmt::format("asked to start {} ranks, but this process is already rank {} of the {} that its "
                    "launcher started: ask for {}, or run without a launcher",
                    size, job.rank, job.size, job.size));
  const Group world = init(options);
  try {
    function(world);
  } catch (const std::exception& error) {
    world.abort(fmt::format("rank {} failed: {}", job.rank, launch::message_of(error)));
    throw;
  }
}

}  // namespace

void spawn(int size, const std::function<void(Group)>& function, const SpawnOptions& options) {
  if (const Job job = current_job(); job.size > 1) return join_job(job, size, function, options.group);
  if (size < 1 || size > launch::kMostWorkers)
    throw InputError(fmt::format("cannot start {} ranks: ask for 1 to {}", size, launch::kMostWorkers));

  const Reports reports(size);
  release_openmp_threads();
  std::cout.flush();
  const int signal = launch::run_guarded(launch::kStopSignals, [&] {
    try {
      return supervise(function, options, reports);
    } catch (...) {
      reports.of_job().write_current("the supervisor");
      return 0;
    }
  });
  reports.of_job().rethrow();
  if (signal != 0) {
    raise(signal);
    throw Error("stopped by " + launch::signal_name(signal));
  }
}

}  // namespace lockstep
