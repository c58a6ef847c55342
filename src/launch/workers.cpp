#include "launch/workers.h"

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <cstring>

#include "cluster/environment.h"
#include "cluster/gpus.h"

namespace lockstep::launch {
namespace {

namespace env = cluster::env;
namespace fs = std::filesystem;
using std::to_string;

/// As in torchrun, a folder by this name asks for logs to be dropped.
constexpr auto kNowhere = "/dev/null";
constexpr int kCannotExecute = 127;

std::string substitute(std::string text, const std::string& name, const std::string& value) {
  const std::string macro = "${" + name + "}";
  for (size_t at = 0; (at = text.find(macro, at)) != std::string::npos; at += value.size())
    text.replace(at, macro.size(), value);
  return text;
}

fs::path make_log_folder(const RunConfig& config) {
  const WorkerConfig& workers = config.workers;
  if (workers.log_dir == kNowhere) return {};
  if (workers.log_dir.empty() && !workers.redirects.any() && !workers.tee.any()) return {};
  const fs::path parent = workers.log_dir.empty() ? fs::temp_directory_path() : fs::absolute(workers.log_dir);
  std::string name = config.id.substr(0, 200);
  std::ranges::replace(name, '/', '_');
  std::string folder = parent / (name + "_XXXXXX");
  std::error_code error;
  fs::create_directories(parent, error);
  if (!error && mkdtemp(folder.data()) == nullptr) error.assign(errno, std::generic_category());
  if (error) throw InputError(fmt::format("cannot write logs in {}: {}", parent.string(), error.message()));
  return folder;
}

std::vector<char*> pointers(std::vector<std::string>& strings) {
  std::vector<char*> list(strings.size() + 1);
  std::ranges::transform(strings, list.begin(), [](std::string& text) { return text.data(); });
  return list;
}

/// All that a new process needs in order to execute a program, made ready beforehand.
class Execution {
 public:
  /// With no `cpus`, it keeps the launcher's.
  Execution(std::vector<std::string> command, const std::map<std::string, std::string>& variables,
            const cluster::Cpus& cpus)
      : command_(std::move(command)), arguments_(pointers(command_)) {
    for (char** entry = environ; *entry != nullptr; ++entry)
      if (!variables.contains(std::string(*entry, std::strcspn(*entry, "=")))) entries_.emplace_back(*entry);
    for (const auto& [name, value] : variables) entries_.push_back(fmt::format("{}={}", name, value));
    environment_ = pointers(entries_);
    for (const auto& cpu : cpus) {
      mask_.resize(std::max<size_t>(mask_.size(), cpu.id / CPU_SETSIZE + 1));
      CPU_SET(cpu.id % CPU_SETSIZE, &mask_[cpu.id / CPU_SETSIZE]);
    }
  }

  int run() const {
    if (!mask_.empty()) sched_setaffinity(0, mask_.size() * sizeof(cpu_set_t), mask_.data());
    execve(arguments_.front(), arguments_.data(), environment_.data());
    for (const char* part : {"cannot run ", command_.front().c_str(), ": ", strerrordesc_np(errno), "\n"})
      std::ignore = write(STDERR_FILENO, part, std::strlen(part));
    return kCannotExecute;
  }

 private:
  std::vector<std::string> command_, entries_;
  std::vector<char*> arguments_, environment_;
  std::vector<cpu_set_t> mask_;
};

}  // namespace

Workers::Workers(const RunConfig& config) : config_(config) {
  const WorkerConfig& workers = config.workers;
  const bool binds = workers.binding != cluster::Binding::None;
  const auto gpus = binds || workers.virtual_local_rank ? cluster::read_gpus() : cluster::Gpus();
  for (const auto& gpu : gpus.visible) gpus_.push_back(gpu.selector);
  if (workers.virtual_local_rank && int(gpus_.size()) < workers.count)
    throw InputError(
        fmt::format("--virtual-local-rank needs a GPU for each of {} workers, but {} are visible",
                    workers.count, gpus_.size()));
  if (binds || (workers.count > 1 && !env::get(env::kThreads)))
    placements_ = place_ranks(cluster::read_topology(), workers.count, workers.binding, gpus.numa_nodes());
  log_folder_ = make_log_folder(config);
}

Workers::Variables Workers::shared_variables(const Plan& plan, size_t index,
                                             const cluster::Endpoint& store) const {
  std::string signals;
  for (const int signal : config_.supervisor.stop_signals)
    signals += (signals.empty() ? "" : ",") + signal_name(signal);
  Variables variables = {
      {env::kLocalWorldSize, to_string(config_.workers.count)},
      {env::kGroupRank, to_string(index)},
      {env::kGroupWorldSize, to_string(plan.members.size())},
      {env::kRoleName, config_.workers.role},
      {env::kMasterAddr, store.host},
      {env::kMasterPort, to_string(store.port)},
      {env::kRunId, config_.id},
      {env::kRestartCount, to_string(plan.round)},
      {env::kMaxRestarts, to_string(config_.rules.max_restarts)},
      {env::kUseAgentStore, "True"},
      {env::kSignalsToHandle, signals},
      {env::kNcclErrorHandling, env::get(env::kNcclErrorHandling).value_or("1")},
  };
  // Left to itself, Gloo listens on whatever the host's name resolves to: loopback on many hosts of a larger
  // job, and the network for a job on one host.
  if (!env::get(env::kGlooInterface)) {
    std::string towards = store.host;
    if (const auto& local = config_.rendezvous.local_address; !local.empty())
      if (const auto own = cluster::own_address(local); own && *own != cluster::kEveryAddress) towards = *own;
    if (const auto name = cluster::interface_towards(towards)) variables[env::kGlooInterface] = *name;
  }
  return variables;
}

std::array<Route, 2> Workers::routes(int rank, int local_rank, const fs::path& folder) const {
  const WorkerConfig& workers = config_.workers;
  std::string prefix = env::get(env::kLinePrefix).value_or("[${role_name}${local_rank}]:");
  prefix = substitute(prefix, "rank", to_string(rank));
  prefix = substitute(prefix, "local_rank", to_string(local_rank));
  prefix = substitute(prefix, "hostname", cluster::host_name());
  prefix = substitute(prefix, "role_name", workers.role);
  const bool shown = workers.shown_ranks.empty() || workers.shown_ranks.contains(local_rank);
  const auto route = [&](int fd, const char* file) -> Route {
    const bool tee = workers.tee.has(local_rank, fd);
    const bool logged = tee || workers.redirects.has(local_rank, fd);
    return {.to_console = shown && (tee || !logged),
            .prefix = tee ? prefix : "",
            .file = logged && !folder.empty() ? folder / file : ""};
  };
  return {route(STDOUT_FILENO, "stdout.log"), route(STDERR_FILENO, "stderr.log")};
}

std::vector<WorkerSpec> Workers::specs(const Plan& plan, size_t index, const cluster::Endpoint& store) const {
  const WorkerConfig& workers = config_.workers;
  int size = 0, role_size = 0, first_rank = 0, first_role_rank = 0;
  for (size_t i = 0; i < plan.members.size(); ++i) {
    if (i == index) std::tie(first_rank, first_role_rank) = std::pair(size, role_size);
    size += plan.members[i].workers;
    if (plan.members[i].role == workers.role) role_size += plan.members[i].workers;
  }
  Variables variables = shared_variables(plan, index, store);
  variables[env::kWorldSize] = to_string(size);
  variables[env::kRoleWorldSize] = to_string(role_size);

  std::vector<WorkerSpec> specs;
  for (int local_rank = 0; local_rank < workers.count; ++local_rank) {
    const int rank = first_rank + local_rank;
    fs::path folder;
    if (!log_folder_.empty()) {
      folder = log_folder_ / ("attempt_" + to_string(plan.round)) / to_string(local_rank);
      fs::create_directories(folder);
    }
    variables[env::kRank] = to_string(rank);
    variables[env::kRoleRank] = to_string(first_role_rank + local_rank);
    variables[env::kLocalRank] = to_string(workers.virtual_local_rank ? 0 : local_rank);
    variables[env::kErrorFile] = folder.empty() ? "" : folder / "error.json";
    if (workers.virtual_local_rank) variables[env::kVisibleGpus] = gpus_[local_rank];
    if (!placements_.empty() && !env::get(env::kThreads))
      variables[env::kThreads] = to_string(placements_[local_rank].threads);
    const auto cpus =
        workers.binding != cluster::Binding::None ? placements_[local_rank].cpus : cluster::Cpus();
    auto command = workers.command;
    for (auto& argument : command) argument = substitute(argument, "local_rank", to_string(local_rank));
    const auto execution = std::make_shared<const Execution>(std::move(command), variables, cpus);
    specs.push_back({.rank = rank,
                     .main = [execution] { return execution->run(); },
                     .routes = routes(rank, local_rank, folder),
                     .only_executes = true});
  }
  return specs;
}

}  // namespace lockstep::launch
