#include <fmt/format.h>
#include <sys/prctl.h>

#include <algorithm>

#include "cli/commands.h"
#include "cli/run_flags.h"
#include "cluster/environment.h"
#include "cluster/gpus.h"
#include "cluster/scheduler.h"
#include "cluster/text.h"
#include "launch/agent.h"
#include "launch/guard.h"
#include "launch/program.h"

namespace lockstep::cli {
namespace {

using namespace std::chrono_literals;
using namespace cluster;
using launch::RunConfig;

constexpr uint16_t kStaticPort = 29500, kElasticPort = 29400;
constexpr int kMostHosts = 100'000;

launch::StreamChoice read_streams(const RunFlags& flags, const std::string& name) {
  launch::StreamChoice choice;
  const auto entries = split(flags.get(name).value_or("0"), ',');
  for (const auto& entry : entries) {
    const auto parts = split(entry, ':');
    if (parts.size() == 2) {
      const int rank = int(parse_integer(parts[0], "a rank in --" + name));
      choice.by_rank[rank] = int(parse_integer(parts[1], "a choice of streams in --" + name, 0, 3));
    } else {
      choice.all = int(parse_integer(entries.size() == 1 ? entry : *flags.get(name), "--" + name, 0, 3));
    }
  }
  return choice;
}

std::vector<std::string> read_command(const RunFlags& flags) {
  using Kind = launch::ProgramKind;
  if (flags.rest().empty()) throw InputError("name a program to run: see `lockstep run --help`");
  if (flags.is_on("module") && flags.is_on("no-python"))
    throw InputError("--module needs Python, so it cannot go with --no-python");
  const Kind kind = flags.is_on("run-path")    ? Kind::Script
                    : flags.is_on("module")    ? Kind::Module
                    : flags.is_on("no-python") ? Kind::Executable
                                               : Kind::Guess;
  auto command = launch::command_for(flags.rest().front(), kind, LOCKSTEP_PYTHON);
  command.insert(command.end(), flags.rest().begin() + 1, flags.rest().end());
  return command;
}

launch::WorkerConfig read_workers(const RunFlags& flags) {
  launch::WorkerConfig workers = {.count = parse_worker_count(flags.get("nproc-per-node").value_or("1")),
                                  .role = flags.get("role").value_or("default"),
                                  .binding = parse_binding(flags.get("numa-binding").value_or("")),
                                  .virtual_local_rank = flags.is_on("virtual-local-rank"),
                                  .log_dir = flags.get("log-dir").value_or(""),
                                  .redirects = read_streams(flags, "redirects"),
                                  .tee = read_streams(flags, "tee")};
  for (const auto& rank : split(flags.get("local-ranks-filter").value_or(""), ','))
    workers.shown_ranks.insert(int(parse_integer(rank, "a rank in --local-ranks-filter")));
  if (const auto prefix = flags.get("log-line-prefix-template"); prefix && !prefix->empty())
    setenv(cluster::env::kLinePrefix, prefix->c_str(), /*overwrite=*/1);
  workers.command = read_command(flags);
  return workers;
}

launch::SupervisorOptions read_signals(const RunFlags& flags) {
  launch::SupervisorOptions options;
  if (const auto names = flags.get("signals-to-handle")) {
    options.stop_signals.clear();
    for (const auto& name : split(*names, ',')) options.stop_signals.push_back(launch::parse_signal(name));
  }
  if (const auto seconds = flags.get("shutdown-timeout")) {
    options.shutdown_timeout = parse_seconds(*seconds, "--shutdown-timeout");
  } else if (const auto variable = env::get(env::kShutdownTimeout)) {
    options.shutdown_timeout = parse_seconds(*variable, env::kShutdownTimeout);
  }
  return options;
}

/// The job of srun or mpirun, if its tasks are this job's launchers. `hosts` is their number, if it was
/// given.
std::optional<Job> scheduled_job(std::optional<int> hosts) {
  if (hosts == 1) return std::nullopt;
  Job job = scheduler_job();
  if (job.size == 1 || job.size != hosts.value_or(job.size)) return std::nullopt;
  if (job.local_size > 1 && !hosts)
    throw InputError(
        fmt::format("{} started {} launchers on this host: start one a host "
                    "(srun --ntasks-per-node=1), or start the program with no `lockstep run`",
                    job.launcher, job.local_size));
  return job;
}

void read_host_range(const std::string& text, launch::JobRules& rules) {
  const auto ends = split(text, ':');
  if (ends.empty() || ends.size() > 2)
    throw InputError("--nnodes is '" + text + "': it must be N or MIN:MAX");
  rules.min_hosts = int(parse_integer(ends.front(), "--nnodes", 1, kMostHosts));
  rules.max_hosts = int(parse_integer(ends.back(), "MAX in --nnodes", rules.min_hosts, kMostHosts));
}

bool parse_truth(std::string text, const std::string& what) {
  for (char& character : text) character = char(std::tolower(character));
  for (const auto* yes : {"1", "true", "t", "yes", "y"})
    if (text == yes) return true;
  for (const auto* no : {"0", "false", "f", "no", "n"})
    if (text == no) return false;
  throw InputError(fmt::format("{} is '{}': it must be true or false", what, text));
}

void read_timing(const RunFlags& flags, bool is_static, RunConfig& config) {
  auto& rules = config.rules;
  auto& rendezvous = config.rendezvous;
  std::optional<std::chrono::milliseconds> read_timeout;
  int64_t missed_beats = 3;
  for (const auto& entry : split(flags.get("rdzv-conf").value_or(""), ',')) {
    const auto parts = split(entry, '=');
    if (parts.size() != 2)
      throw InputError("--rdzv-conf has '" + entry + "': it must be KEY=VALUE,KEY=VALUE");
    const std::string &key = parts[0], &value = parts[1], what = key + " in --rdzv-conf";
    if (key == "join_timeout" || key == "timeout") {
      rules.join_timeout = parse_seconds(value, what);
    } else if (key == "last_call_timeout") {
      rules.last_call = parse_seconds(value, what);
    } else if (key == "read_timeout") {
      read_timeout = parse_seconds(value, what);
    } else if (key == "keep_alive_interval") {
      rendezvous.heartbeat = std::max(parse_seconds(value, what), 100ms);
    } else if (key == "keep_alive_max_attempt") {
      missed_beats = parse_integer(value, what, 1, 1000);
    } else if (key == "is_host") {
      rendezvous.is_host = parse_truth(value, what);
    } else if (key == "close_timeout" || key == "heartbeat_timeout") {
      parse_seconds(value, what);  // They bound torchrun's retries of its own writes, and we make none.
    } else if (entry != "store_type=tcp") {
      throw InputError("--rdzv-conf " + entry + " is not supported: see docs/clusters.md for the keys");
    }
  }
  rules.silence = rendezvous.heartbeat * missed_beats;
  // Hosts with fixed places may be started in any order, so they wait for node 0 as for any other.
  rendezvous.connect_timeout = read_timeout.value_or(
      is_static ? rules.join_timeout : std::min(rules.join_timeout, rendezvous.connect_timeout));
  const auto poll = parse_seconds(flags.get("monitor-interval").value_or("0.1"), "--monitor-interval");
  rendezvous.poll = std::clamp(poll, 1ms, rendezvous.heartbeat / 4);
}

Endpoint read_endpoint(const RunFlags& flags, bool is_static, const std::optional<Job>& job, uint16_t port) {
  if (job) port = job->master_port;
  if (const auto named = flags.get("rdzv-endpoint"); named && !named->empty())
    return parse_endpoint(*named, "--rdzv-endpoint", is_static ? port : kElasticPort);
  if (const auto named = flags.get("master-port"))
    port = parse_integer(*named, "--master-port", 0, UINT16_MAX);
  if (const auto named = flags.get("master-addr")) return parse_endpoint(*named, "--master-addr", port);
  if (!job) return {kLoopback, port};
  if (job->master_address.empty())
    throw InputError(job->launcher + " does not say which host is the first: give --master-addr");
  return parse_endpoint(job->master_address, env::kMasterAddr, port);
}

void read_rendezvous(const RunFlags& flags, RunConfig& config) {
  const bool standalone = flags.is_on("standalone");
  const std::string backend = standalone ? "c10d" : flags.get("rdzv-backend").value_or("static");
  if (backend != "static" && backend != "c10d")
    throw InputError("--rdzv-backend " + backend + " is not supported: use c10d, which needs no server");
  const bool is_static = backend == "static";

  auto& rules = config.rules;
  auto& rendezvous = config.rendezvous;
  const auto hosts = flags.get("nnodes");
  if (hosts) read_host_range(*hosts, rules);
  const auto job = scheduled_job(hosts || standalone ? std::optional(rules.max_hosts) : std::nullopt);
  if (job && !hosts) rules.min_hosts = rules.max_hosts = job->size;
  rules.max_restarts = int(parse_integer(flags.get("max-restarts").value_or("0"), "--max-restarts"));
  read_timing(flags, is_static, config);
  // A host that joins later comes from another step, so only a job of fixed places is named after its own.
  config.id = flags.get("rdzv-id").value_or(is_static && job && !job->id.empty() ? job->id : "none");

  if (standalone) {
    if (rules.min_hosts > 1) throw InputError("--standalone is for one host, but --nnodes asks for more");
    rules.max_hosts = 1;
    config.id = launch::unique_id();
    return;
  }
  if (is_static) {
    if (rules.min_hosts != rules.max_hosts) throw InputError("a range in --nnodes needs --rdzv-backend c10d");
    const auto place = flags.get("node-rank").value_or(std::to_string(job ? job->rank : 0));
    rendezvous.node_rank = int(parse_integer(place, "--node-rank", 0, rules.max_hosts - 1));
    rendezvous.is_host = rendezvous.node_rank == 0;
  }
  if (config.is_one_host()) {
    // Nobody else has to find this job, so it stays off the network, and takes a given port only if workers
    // would be told that port by torchrun too.
    const Endpoint named = read_endpoint(flags, is_static, std::nullopt, 0);
    if (is_static) rendezvous.endpoint.port = named.port;
    return;
  }
  rendezvous.endpoint = read_endpoint(flags, is_static, job, is_static ? kStaticPort : kElasticPort);
  if (rendezvous.endpoint.port == 0)
    throw InputError("port 0 is for one host: other hosts could not find it");
  if (const auto local = flags.get("local-addr")) {
    rendezvous.local_address = parse_endpoint(*local, "--local-addr", 0).host;
    if (!own_address(rendezvous.local_address))
      throw InputError("--local-addr " + *local + " is not an address of this host");
  }
  rendezvous.terms = {
      {launch::kJobTerm, config.id},
      {"--rdzv-backend", backend},
      {"--nnodes", fmt::format("{}:{}", rules.min_hosts, rules.max_hosts)},
      {"--max-restarts", std::to_string(rules.max_restarts)},
      {"--rdzv-conf keep_alive_interval", seconds_text(rendezvous.heartbeat)},
      {"--rdzv-conf keep_alive_max_attempt", std::to_string(rules.silence / rendezvous.heartbeat)}};
}

}  // namespace

int parse_worker_count(const std::string& text) {
  if (text == "gpu" || text == "auto") {
    if (const auto gpus = read_gpus().visible; !gpus.empty()) return int(gpus.size());
    if (text == "gpu") throw InputError("--nproc-per-node is gpu, but no GPU is visible");
  }
  if (text != "cpu" && text != "auto")
    return int(parse_integer(text, "--nproc-per-node", 1, launch::kMostWorkers));
  const Topology topology = read_topology();
  return std::min(int(topology.allowed.size()), topology.quota > 0 ? topology.quota : INT_MAX);
}

Binding parse_binding(const std::string& text) {
  const std::map<std::string, Binding> modes = {{"", Binding::None},
                                                {"node", Binding::Node},
                                                {"socket", Binding::Socket},
                                                {"exclusive", Binding::Exclusive},
                                                {"core-complex", Binding::CoreComplex}};
  if (modes.contains(text)) return modes.at(text);
  throw InputError("--numa-binding is '" + text + "': it must be node, socket, exclusive or core-complex");
}

int run(int argc, char** argv) {
  const RunFlags flags(argc - 1, argv + 1);
  if (flags.is_on("help")) {
    fmt::print("{}", RunFlags::help());
    return 0;
  }
  RunConfig config = {.workers = read_workers(flags), .supervisor = read_signals(flags)};
  read_rendezvous(flags, config);

  // Should the supervisor be the one that is killed, this process adopts what it leaves behind.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  try {
    return launch::run_guarded(config.supervisor.stop_signals, [&] {
      prctl(PR_SET_NAME, "supervisor");  // So that `killall -9 lockstep` leaves it to clean up.
      try {
        return launch::run_agent(config);
      } catch (const std::exception& error) {
        return print_error(error);
      }
    });
  } catch (const Error&) {
    launch::kill_descendants();
    throw;
  }
}

}  // namespace lockstep::cli
