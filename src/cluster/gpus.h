#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep::cluster {

struct Gpu {
  /// What names it in CUDA_VISIBLE_DEVICES.
  std::string selector;
  std::string name;
  uint64_t bytes = 0;
  /// -1 if it is unknown.
  int numa_node = -1;
  /// Its link to each visible GPU, in the words of `nvidia-smi topo -m`, with "NV" for any NVLink.
  std::vector<std::string> links;
};

struct Gpus {
  /// Those in CUDA_VISIBLE_DEVICES, in its order.
  std::vector<Gpu> visible;
  std::string driver;

  std::vector<int> numa_nodes() const;
};

/// Asks NVML, which starts no CUDA context. With no NVIDIA driver, there are no GPUs.
Gpus read_gpus();

}  // namespace lockstep::cluster
