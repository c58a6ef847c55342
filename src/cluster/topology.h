#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

namespace lockstep::cluster {

/// A hardware thread: its number in the kernel, and the parts of the machine that it belongs to.
struct Cpu {
  int id = 0;
  int core = 0;
  int complex = 0;  ///< Cores that share a level-3 cache.
  int numa_node = 0;
  int socket = 0;
};
using Cpus = std::vector<Cpu>;

struct Cache {
  std::string name;
  int count = 0;
  uint64_t bytes = 0;
};

struct NumaNode {
  int id = 0;
  uint64_t bytes = 0;
};

struct Topology {
  std::string processor;
  /// Neighbours in this order are neighbours in the machine.
  Cpus cpus;
  /// Those in this process's affinity mask.
  Cpus allowed;
  /// How many CPUs' worth of time its control group grants, or 0 if there is no limit.
  int quota = 0;
  std::vector<Cache> caches;
  std::vector<NumaNode> numa_nodes;

  /// The compute threads for each of `ranks` that share the allowed CPUs: one a physical core.
  int threads_each(int ranks) const;
};

Topology read_topology();

/// The thread count in OMP_NUM_THREADS, or 0.
int chosen_threads();

/// The distinct values of one field, in order: `parts(cpus, &Cpu::core)` are the cores.
std::vector<int> parts(const Cpus& cpus, int Cpu::* field);

/// The CPUs whose `field` is one of `values`.
Cpus having(const Cpus& cpus, int Cpu::* field, const std::set<int>& values);

/// "0-3,8".
std::string cpu_list(const Cpus& cpus);

/// The modes of torchrun's --numa-binding.
enum class Binding { None, Node, Socket, Exclusive, CoreComplex };

struct Placement {
  Cpus cpus;
  int threads = 1;
};

/// Where each of a host's ranks runs. A rank belongs to the NUMA node of its GPU, given in `gpu_nodes`;
/// ranks with no GPU are spread evenly over the nodes.
///
/// Binding::None gives each rank its share of threads but leaves it free to move, so that a second job or a
/// data loader's processes never crowd onto one core while another is idle.
std::vector<Placement> place_ranks(const Topology& topology, int ranks, Binding binding,
                                   const std::vector<int>& gpu_nodes = {});

}  // namespace lockstep::cluster
