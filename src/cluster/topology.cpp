#include "cluster/topology.h"

#include <hwloc.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <set>

#include "cluster/environment.h"
#include "lockstep/job.h"
#include "support/descriptor.h"

namespace lockstep::cluster {
namespace {

using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

Bitmap new_bitmap() { return {hwloc_bitmap_alloc(), hwloc_bitmap_free}; }

/// The tightest cpu.max from this process's control group up to the root.
int read_quota() {
  std::ifstream groups("/proc/self/cgroup");
  int quota = 0;
  for (std::string line; std::getline(groups, line);) {
    if (!line.starts_with("0::/")) continue;
    for (std::filesystem::path group = line.substr(4);; group = group.parent_path()) {
      double time = 0, period = 0;
      if (std::ifstream("/sys/fs/cgroup" / group / "cpu.max") >> time >> period) {
        const int cpus = int(std::ceil(time / period));
        quota = quota == 0 ? cpus : std::min(quota, cpus);
      }
      if (group == group.parent_path()) break;
    }
  }
  return quota;
}

Cpu describe(hwloc_topology_t machine, hwloc_obj_t unit) {
  const auto index_of = [&](hwloc_obj_type_t type, int fallback) {
    const hwloc_obj* part = hwloc_get_ancestor_obj_by_type(machine, type, unit);
    return part != nullptr ? int(part->logical_index) : fallback;
  };
  const int socket = index_of(HWLOC_OBJ_PACKAGE, 0);
  return {.id = int(unit->os_index),
          .core = index_of(HWLOC_OBJ_CORE, int(unit->logical_index)),
          .complex = index_of(HWLOC_OBJ_L3CACHE, socket),
          .numa_node = std::max(0, hwloc_bitmap_first(unit->nodeset)),
          .socket = socket};
}

/// The CPUs for a rank that is number `index` of `count` on a NUMA node.
Cpus bound_cpus(const Cpus& allowed, Binding binding, int node, size_t index, size_t count) {
  if (binding == Binding::None) return allowed;
  Cpus near = having(allowed, &Cpu::numa_node, {node});
  if (binding == Binding::Node) return near;
  if (binding == Binding::Socket) return having(allowed, &Cpu::socket, {near.front().socket});
  if (binding == Binding::CoreComplex) {
    const auto complexes = parts(near, &Cpu::complex);
    return having(near, &Cpu::complex, {complexes[index % complexes.size()]});
  }
  // With more ranks than cores, any fixed choice would give some cores more ranks than others.
  const auto cores = parts(near, &Cpu::core);
  if (count > cores.size()) return near;
  const auto boundary = [&](size_t i) { return cores.begin() + i * cores.size() / count; };
  return having(near, &Cpu::core, std::set(boundary(index), boundary(index + 1)));
}

int share(const Cpus& cpus, int sharers, int quota, int ranks) {
  const int cores = int(parts(cpus, &Cpu::core).size()) / sharers;
  return std::max(1, quota > 0 ? std::min(cores, quota / ranks) : cores);
}

}  // namespace

int Topology::threads_each(int ranks) const { return share(allowed, ranks, quota, ranks); }

Topology read_topology() {
  hwloc_topology_t machine = nullptr;
  checked(hwloc_topology_init(&machine), "start hwloc");
  const std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)> owner(machine,
                                                                                 hwloc_topology_destroy);
  // Otherwise hwloc visits each CPU in turn, which is slow on a busy machine.
  hwloc_topology_set_flags(machine, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
  checked(hwloc_topology_load(machine), "read the machine's topology");
  const Bitmap mask = new_bitmap();
  checked(hwloc_get_cpubind(machine, mask.get(), HWLOC_CPUBIND_THREAD), "read the affinity mask");

  const auto each = [&](hwloc_obj_type_t type, const auto& visit) {
    for (hwloc_obj_t part = nullptr; (part = hwloc_get_next_obj_by_type(machine, type, part)) != nullptr;)
      visit(part);
  };
  Topology topology = {.quota = read_quota()};
  each(HWLOC_OBJ_PU, [&](hwloc_obj_t unit) {
    topology.cpus.push_back(describe(machine, unit));
    if (hwloc_bitmap_isset(mask.get(), unit->os_index)) topology.allowed.push_back(topology.cpus.back());
  });
  each(HWLOC_OBJ_PACKAGE, [&](hwloc_obj_t socket) {
    if (const char* model = hwloc_obj_get_info_by_name(socket, "CPUModel")) topology.processor = model;
  });
  each(HWLOC_OBJ_NUMANODE, [&](hwloc_obj_t node) {
    topology.numa_nodes.push_back({int(node->os_index), node->attr->numanode.local_memory});
  });
  for (const auto& [name, type] :
       {std::pair("L1", HWLOC_OBJ_L1CACHE), {"L2", HWLOC_OBJ_L2CACHE}, {"L3", HWLOC_OBJ_L3CACHE}}) {
    if (const hwloc_obj* cache = hwloc_get_obj_by_type(machine, type, 0))
      topology.caches.push_back({name, hwloc_get_nbobjs_by_type(machine, type), cache->attr->cache.size});
  }
  return topology;
}

int chosen_threads() {
  // It may list a count for each level of nesting.
  const long count = std::strtol(env::get(env::kThreads).value_or("").c_str(), nullptr, 10);
  return int(std::clamp<long>(count, 0, INT_MAX));
}

std::vector<int> parts(const Cpus& cpus, int Cpu::* field) {
  std::set<int> values;
  for (const Cpu& cpu : cpus) values.insert(cpu.*field);
  return {values.begin(), values.end()};
}

Cpus having(const Cpus& cpus, int Cpu::* field, const std::set<int>& values) {
  Cpus chosen;
  std::ranges::copy_if(cpus, std::back_inserter(chosen),
                       [&](const Cpu& cpu) { return values.contains(cpu.*field); });
  return chosen;
}

std::string cpu_list(const Cpus& cpus) {
  const Bitmap set = new_bitmap();
  for (const Cpu& cpu : cpus) hwloc_bitmap_set(set.get(), cpu.id);
  std::string text(hwloc_bitmap_list_snprintf(nullptr, 0, set.get()), '\0');
  hwloc_bitmap_list_snprintf(text.data(), text.size() + 1, set.get());
  return text;
}

std::vector<Placement> place_ranks(const Topology& topology, int ranks, Binding binding,
                                   const std::vector<int>& gpu_nodes) {
  const auto nodes = parts(topology.allowed, &Cpu::numa_node);
  std::map<int, std::vector<int>> ranks_on_node;
  for (int rank = 0; rank < ranks; ++rank) {
    const int gpu_node = gpu_nodes.empty() ? -1 : gpu_nodes[rank % gpu_nodes.size()];
    const bool usable = std::ranges::binary_search(nodes, gpu_node);
    ranks_on_node[usable ? gpu_node : nodes[rank * nodes.size() / ranks]].push_back(rank);
  }
  std::vector<Placement> placements(ranks);
  std::map<int, int> ranks_on_cpu;
  for (const auto& [node, members] : ranks_on_node) {
    for (size_t index = 0; index < members.size(); ++index) {
      auto& cpus = placements[members[index]].cpus;
      cpus = bound_cpus(topology.allowed, binding, node, index, members.size());
      for (const Cpu& cpu : cpus) ++ranks_on_cpu[cpu.id];
    }
  }
  for (auto& [cpus, threads] : placements)
    threads = share(cpus, ranks_on_cpu[cpus.front().id], topology.quota, ranks);
  return placements;
}

}  // namespace lockstep::cluster

int lockstep::usable_cores() { return cluster::read_topology().threads_each(1); }
