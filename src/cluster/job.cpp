#include "lockstep/job.h"

#include <fmt/format.h>
#include <unistd.h>

#include "cluster/environment.h"
#include "cluster/network.h"
#include "cluster/node_list.h"
#include "cluster/scheduler.h"
#include "cluster/text.h"
#include "lockstep/error.h"

namespace lockstep {
namespace {

using namespace cluster;

/// Reads the variables of a launcher that `evidence`, one of them, shows to be present.
struct Reader {
  const char* evidence;

  std::string text(const char* name) const {
    if (auto value = env::get(name)) return *value;
    throw InputError(
        fmt::format("{0} is set but {1} is not: set it, or unset {0} to run alone", evidence, name));
  }
  int number(const char* name, int low, int high = INT_MAX) const {
    return int(parse_integer(text(name), name, low, high));
  }
  int number_or(int fallback, const char* name, int low, int high = INT_MAX) const {
    return env::get(name) ? number(name, low, high) : fallback;
  }
  Job ranks(const char* launcher, const char* rank, const char* size) const {
    Job job = {.launcher = launcher, .size = number(size, 1)};
    job.rank = number(rank, 0, job.size - 1);
    return job;
  }
};

/// A port that all of a job's ranks arrive at by themselves, below those that Linux hands out on demand.
uint16_t port_for(std::string_view job_id) {
  constexpr unsigned kFirst = 15000, kCount = 14000;
  unsigned hash = 0;
  for (const unsigned char character : job_id) hash = (hash * 131 + character) % kCount;
  return kFirst + hash;
}

/// Fills in where a scheduler's ranks meet. MASTER_ADDR and MASTER_PORT overrule what it implies.
void find_master(Job& job, const std::string& first_host) {
  const bool one_host = job.local_size == job.size;
  job.master_address = env::get(env::kMasterAddr).value_or(one_host ? kLoopback : first_host);
  job.master_port = Reader{}.number_or(port_for(job.id), env::kMasterPort, 1, UINT16_MAX);
}

Job torchrun_job() {
  const Reader read = {env::kRank};
  Job job = read.ranks("torchrun", env::kRank, env::kWorldSize);
  job.id = env::get(env::kRunId).value_or("");
  job.local_rank = read.number_or(job.rank, env::kLocalRank, 0, job.size - 1);
  job.local_size = read.number_or(job.size, env::kLocalWorldSize, 1, job.size);
  job.restarts = read.number_or(0, env::kRestartCount, 0);
  job.launcher_has_store = env::get(env::kUseAgentStore) == "True";
  if (job.size > 1) {
    job.master_address = read.text(env::kMasterAddr);
    job.master_port = read.number(env::kMasterPort, 1, UINT16_MAX);
  }
  return job;
}

Job mpi_job(const env::RankVariables& names) {
  const Reader read = {names.local_size};
  Job job = read.ranks("mpirun", names.rank, names.size);
  job.id = env::get(env::kMpiJob).value_or("");
  job.local_size = read.number(names.local_size, 1, job.size);
  job.local_rank = read.number(names.local_rank, 0, job.local_size - 1);
  find_master(job, "");
  return job;
}

Job slurm_job() {
  const Reader read = {env::kSlurmSize};
  Job job = read.ranks("slurm", env::kSlurmRank, env::kSlurmSize);
  job.id = read.text(env::kSlurmJob) + "." + read.text(env::kSlurmStep);
  const auto nodes = expand_node_list(read.text(env::kSlurmNodes));
  const auto tasks = expand_task_counts(read.text(env::kSlurmTasksPerNode));
  if (tasks.size() != nodes.size())
    throw InputError(fmt::format("{} names {} nodes, but {} counts tasks for {}", env::kSlurmNodes,
                                 nodes.size(), env::kSlurmTasksPerNode, tasks.size()));
  job.local_size = tasks[read.number(env::kSlurmNode, 0, int(nodes.size()) - 1)];
  job.local_rank = read.number(env::kSlurmLocalRank, 0, job.local_size - 1);
  job.restarts = read.number_or(0, env::kSlurmRestarts, 0);
  find_master(job, nodes.front());
  return job;
}

/// Whether srun started this very process, and torchrun's variables only came along from outside: from a
/// launcher around srun, or from a batch script that exported one RANK for all tasks.
bool slurm_is_innermost() {
  return env::get(env::kSlurmTaskPid) == std::to_string(getpid()) &&
         (env::get(env::kRunId) || env::get(env::kWorldSize) == env::get(env::kSlurmSize));
}

/// A shell from `srun --pty` or salloc is a step too, but its other tasks do not run what is typed there.
bool is_in_step() { return env::get(env::kSlurmSize) && !env::get(env::kSlurmTerminal); }

}  // namespace

Job cluster::scheduler_job() {
  for (const auto& names : {env::kOpenMpi, env::kHydra})
    if (env::get(names.local_size)) return mpi_job(names);
  return is_in_step() ? slurm_job() : Job();
}

Job current_job() {
  if (is_in_step() && slurm_is_innermost()) return slurm_job();
  return env::get(env::kRank) ? torchrun_job() : scheduler_job();
}

}  // namespace lockstep
