#pragma once

#include <cstdlib>
#include <optional>
#include <string>

/// Every environment variable that Lockstep reads or sets.
namespace lockstep::cluster::env {

/// A variable's value. An empty one counts as unset.
inline std::optional<std::string> get(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

// What torchrun and `lockstep run` tell a worker.
inline constexpr auto kRank = "RANK";
inline constexpr auto kWorldSize = "WORLD_SIZE";
inline constexpr auto kLocalRank = "LOCAL_RANK";
inline constexpr auto kLocalWorldSize = "LOCAL_WORLD_SIZE";
inline constexpr auto kGroupRank = "GROUP_RANK";
inline constexpr auto kGroupWorldSize = "GROUP_WORLD_SIZE";
inline constexpr auto kRoleName = "ROLE_NAME";
inline constexpr auto kRoleRank = "ROLE_RANK";
inline constexpr auto kRoleWorldSize = "ROLE_WORLD_SIZE";
inline constexpr auto kMasterAddr = "MASTER_ADDR";
inline constexpr auto kMasterPort = "MASTER_PORT";
inline constexpr auto kRunId = "TORCHELASTIC_RUN_ID";
inline constexpr auto kRestartCount = "TORCHELASTIC_RESTART_COUNT";
inline constexpr auto kMaxRestarts = "TORCHELASTIC_MAX_RESTARTS";
inline constexpr auto kUseAgentStore = "TORCHELASTIC_USE_AGENT_STORE";
inline constexpr auto kErrorFile = "TORCHELASTIC_ERROR_FILE";
inline constexpr auto kSignalsToHandle = "TORCHELASTIC_SIGNALS_TO_HANDLE";
inline constexpr auto kNcclErrorHandling = "TORCH_NCCL_ASYNC_ERROR_HANDLING";

// What torchrun and `lockstep run` read. Each flag also has a default in <kFlagPrefix><FLAG_NAME>.
inline constexpr auto kFlagPrefix = "PET_";
inline constexpr auto kPython = "PYTHON_EXEC";
inline constexpr auto kLinePrefix = "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE";
inline constexpr auto kShutdownTimeout = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT";

// What srun tells a task. A batch script has no step, so it is not taken for a rank.
inline constexpr auto kSlurmJob = "SLURM_JOB_ID";
inline constexpr auto kSlurmStep = "SLURM_STEP_ID";
inline constexpr auto kSlurmRank = "SLURM_PROCID";
inline constexpr auto kSlurmSize = "SLURM_STEP_NUM_TASKS";
inline constexpr auto kSlurmLocalRank = "SLURM_LOCALID";
inline constexpr auto kSlurmNode = "SLURM_NODEID";
inline constexpr auto kSlurmNodes = "SLURM_STEP_NODELIST";
inline constexpr auto kSlurmTasksPerNode = "SLURM_STEP_TASKS_PER_NODE";
inline constexpr auto kSlurmRestarts = "SLURM_RESTART_COUNT";
inline constexpr auto kSlurmTaskPid = "SLURM_TASK_PID";
inline constexpr auto kSlurmTerminal = "SLURM_PTY_PORT";

struct RankVariables {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};
// What mpirun tells a process: Open MPI's, and Hydra (MPICH and Intel MPI).
inline constexpr RankVariables kOpenMpi = {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                                           "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"};
inline constexpr RankVariables kHydra = {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"};
inline constexpr auto kMpiJob = "PMIX_NAMESPACE";

// Where downloads come from and go to.
inline constexpr auto kCache = "LOCKSTEP_CACHE";
inline constexpr auto kXdgCache = "XDG_CACHE_HOME";
inline constexpr auto kHome = "HOME";
inline constexpr auto kDataMirror = "LOCKSTEP_DATA_MIRROR";
inline constexpr auto kHubEndpoint = "HF_ENDPOINT";
/// The last that is set counts.
inline constexpr const char* kCertificateFiles[] = {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"};
inline constexpr auto kCertificateFolder = "SSL_CERT_DIR";

inline constexpr auto kThreads = "OMP_NUM_THREADS";
inline constexpr auto kGlooInterface = "GLOO_SOCKET_IFNAME";
inline constexpr auto kVisibleGpus = "CUDA_VISIBLE_DEVICES";
inline constexpr auto kPath = "PATH";
inline constexpr auto kVirtualEnv = "VIRTUAL_ENV";

}  // namespace lockstep::cluster::env
