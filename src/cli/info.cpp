#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cluster/gpus.h"
#include "launch/store.h"
#include "lockstep/job.h"
#include "lockstep/version.h"

namespace lockstep::cli {
namespace {

using namespace cluster;
using Json = nlohmann::ordered_json;

constexpr auto kHelp =
    R"(Describe this host, its software, the job that this process is in, and where ranks would run.

Usage: lockstep info [--json] [--nproc-per-node N|auto|cpu|gpu] [--numa-binding MODE]

The last two are as for `lockstep run`. The default is the job's ranks on this host, or else auto.
)";

struct Options {
  bool json = false, help = false;
  std::string workers, binding;
};

Options read_options(int argc, char** argv) {
  Options options;
  for (int at = 2; at < argc; ++at) {
    const std::string word = argv[at];
    std::string flag = word.substr(0, word.find('='));
    std::ranges::replace(flag, '_', '-');
    const auto value = [&]() -> std::string {
      if (flag.size() < word.size()) return word.substr(flag.size() + 1);
      if (++at == argc) throw InputError(flag + " needs a value");
      return argv[at];
    };
    if (word == "--json") {
      options.json = true;
    } else if (word == "--help" || word == "-h") {
      options.help = true;
    } else if (flag == "--nproc-per-node" || flag == "--nproc") {
      options.workers = value();
    } else if (flag == "--numa-binding") {
      options.binding = value();
    } else {
      throw InputError(word + " is not one of the flags in `lockstep info --help`");
    }
  }
  return options;
}

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json describe_cpu(const Topology& topology) {
  Json cpu = {{"model", topology.processor},
              {"sockets", parts(topology.cpus, &Cpu::socket).size()},
              {"cores", parts(topology.cpus, &Cpu::core).size()},
              {"threads", topology.cpus.size()},
              {"allowed", cpu_list(topology.allowed)},
              {"quota", topology.quota > 0 ? Json(topology.quota) : Json()},
              {"caches", Json::array()},
              {"numa_nodes", Json::array()}};
  for (const auto& [name, count, bytes] : topology.caches)
    cpu["caches"].push_back({{"level", name}, {"count", count}, {"bytes", bytes}});
  for (const auto& [id, bytes] : topology.numa_nodes)
    cpu["numa_nodes"].push_back(
        {{"id", id}, {"bytes", bytes}, {"cpus", cpu_list(having(topology.cpus, &Cpu::numa_node, {id}))}});
  return cpu;
}

Json describe_job(const Job& job, int gpus) {
  return {{"launcher", job.launcher},
          {"id", or_null(job.id)},
          {"rank", job.rank},
          {"size", job.size},
          {"local_rank", job.local_rank},
          {"local_size", job.local_size},
          {"restarts", job.restarts},
          {"master_address", or_null(job.master_address)},
          {"master_port", job.master_port != 0 ? Json(job.master_port) : Json()},
          {"gpu", gpus > 0 ? Json(job.device_index(gpus)) : Json()}};
}

Json describe(const Options& options) {
  const Job job = current_job();
  const Binding binding = parse_binding(options.binding);
  const int ranks = options.workers.empty() && job.size > 1
                        ? job.local_size
                        : parse_worker_count(options.workers.empty() ? "auto" : options.workers);
  const Topology topology = read_topology();
  const Gpus gpus = read_gpus();
  const int gpu_count = int(gpus.visible.size());
  const auto versions = launch::load_torch_module().versions();
  Json all = {{"host", host_name()},
              {"cpu", describe_cpu(topology)},
              {"gpus", Json::array()},
              {"versions",
               {{"lockstep", LOCKSTEP_VERSION},
                {"pytorch", versions.torch},
                {"cuda", or_null(versions.cuda)},
                {"nccl", or_null(versions.nccl)},
                {"driver", or_null(gpus.driver)}}},
              {"job", describe_job(job, gpu_count)},
              {"placement", Json::array()}};
  for (const Gpu& gpu : gpus.visible)
    all["gpus"].push_back({{"name", gpu.name},
                           {"bytes", gpu.bytes},
                           {"numa_node", gpu.numa_node >= 0 ? Json(gpu.numa_node) : Json()},
                           {"links", gpu.links}});

  int rank = 0;
  for (const auto& [cpus, threads] : place_ranks(topology, ranks, binding, gpus.numa_nodes())) {
    all["placement"].push_back({{"local_rank", rank},
                                {"threads", chosen_threads() > 0 ? chosen_threads() : threads},
                                {"cpus", cpu_list(cpus)},
                                {"gpu", gpu_count > 0 ? Json(rank % gpu_count) : Json()}});
    ++rank;
  }
  return all;
}

std::string text(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.is_null() ? "none" : value.dump();
}

std::string size_text(double bytes) {
  const int power = std::clamp(std::ilogb(bytes) / 10, 1, 4);
  return fmt::format("{:.4g} {}iB", std::ldexp(bytes, -10 * power), "KMGT"[power - 1]);
}

/// "key value, key value" for the entries that have a value.
std::string pairs(const Json& object) {
  std::vector<std::string> entries;
  for (const auto& [key, value] : object.items()) {
    std::string words = key;
    std::ranges::replace(words, '_', ' ');
    if (!value.is_null()) entries.push_back(words + " " + text(value));
  }
  return fmt::format("{}", fmt::join(entries, ", "));
}

std::string as_text(const Json& all) {
  std::string page;
  const auto line = [&](const std::string& label, const std::string& value) {
    page += fmt::format("{:<13}{}\n", label, value);
  };
  const Json& cpu = all["cpu"];
  line("Host", text(all["host"]));
  line("Processor", text(cpu["model"]));
  line("", pairs({{"sockets", cpu["sockets"]}, {"cores", cpu["cores"]}, {"threads", cpu["threads"]}}));
  line("Allowed", pairs({{"CPUs", cpu["allowed"]}, {"quota", cpu["quota"]}}));
  for (const Json& cache : cpu["caches"])
    line(text(cache["level"]) + " cache", text(cache["count"]) + " of " + size_text(cache["bytes"]));
  for (const Json& node : cpu["numa_nodes"])
    line("NUMA node " + text(node["id"]), size_text(node["bytes"]) + ", CPUs " + text(node["cpus"]));

  const Json& gpus = all["gpus"];
  if (gpus.empty()) line("GPUs", "none");
  std::string heading;
  for (size_t i = 0; i < gpus.size(); ++i) {
    line(fmt::format("GPU {}", i), fmt::format("{}, {}, NUMA node {}", text(gpus[i]["name"]),
                                               size_text(gpus[i]["bytes"]), text(gpus[i]["numa_node"])));
    heading += fmt::format("{:>6}", i);
  }
  for (size_t i = 0; gpus.size() > 1 && i < gpus.size(); ++i) {
    if (i == 0) line("Links", heading);
    const auto links = gpus[i]["links"].get<std::vector<std::string>>();
    line(fmt::format("{:>12}", i), fmt::format("{:>6}", fmt::join(links, "")));
  }
  line("Versions", pairs(all["versions"]));
  line("Job", pairs(all["job"]));
  for (const Json& rank : all["placement"]) line(rank["local_rank"] == 0 ? "Placement" : "", pairs(rank));
  return page;
}

}  // namespace

int info(int argc, char** argv) {
  const Options options = read_options(argc, argv);
  if (options.help) {
    fmt::print("{}", kHelp);
  } else if (options.json) {
    fmt::print("{}\n", describe(options).dump(-1, ' ', false, Json::error_handler_t::replace));
  } else {
    fmt::print("{}", as_text(describe(options)));
  }
  return 0;
}

}  // namespace lockstep::cli
