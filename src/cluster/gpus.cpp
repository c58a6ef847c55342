#include "cluster/gpus.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

#include "cluster/environment.h"
#include "cluster/text.h"

namespace lockstep::cluster {
namespace {

using Device = void*;

/// A session with the driver's library. Its header comes with the CUDA toolkit, which a build may lack.
class Nvml {
 public:
  Nvml() : library_(dlopen("libnvidia-ml.so.1", RTLD_NOW)), started_(call("nvmlInit_v2")) {}
  Nvml(const Nvml&) = delete;
  Nvml& operator=(const Nvml&) = delete;
  ~Nvml() {
    if (started_) call("nvmlShutdown");
  }

  /// Whether the function exists and succeeded.
  template <class... Arguments>
  bool call(const char* name, Arguments... arguments) const {
    void* function = library_ != nullptr ? dlsym(library_, name) : nullptr;
    return function != nullptr && reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
  }

  template <class... Arguments>
  std::string text(const char* name, Arguments... arguments) const {
    char buffer[128] = "";
    call(name, arguments..., buffer, unsigned{sizeof buffer});
    return buffer;
  }

 private:
  void* library_;
  bool started_;
};

/// The device with this index, or whose UUID starts so. Null if there is none.
Device find_device(const Nvml& nvml, unsigned count, const std::string& selector) {
  Device device = nullptr;
  if (selector.starts_with("MIG-")) nvml.call("nvmlDeviceGetHandleByUUID", selector.c_str(), &device);
  for (unsigned index = 0; index < count && device == nullptr; ++index) {
    Device candidate = nullptr;
    if (!nvml.call("nvmlDeviceGetHandleByIndex_v2", index, &candidate)) continue;
    if (selector.starts_with("GPU-") ? nvml.text("nvmlDeviceGetUUID", candidate).starts_with(selector)
                                     : selector == std::to_string(index))
      device = candidate;
  }
  return device;
}

Gpu describe(const Nvml& nvml, Device device, const std::string& selector) {
  constexpr unsigned kScopeNode = 0;
  std::array<unsigned long long, 3> total_free_used{};
  nvml.call("nvmlDeviceGetMemoryInfo", device, total_free_used.data());
  unsigned long nodes = 0;
  nvml.call("nvmlDeviceGetMemoryAffinity", device, 1U, &nodes, kScopeNode);
  return {.selector = selector,
          .name = nvml.text("nvmlDeviceGetName", device),
          .bytes = total_free_used[0],
          .numa_node = nodes != 0 ? std::countr_zero(nodes) : -1};
}

std::string link_between(const Nvml& nvml, Device from, Device to) {
  constexpr int kOverNvlink = 2, kStatusOk = 0;
  // By nvmlGpuTopologyLevel_t, which counts in tens.
  constexpr std::array kLevels = {"BOARD", "PIX", "PXB", "PHB", "NODE", "SYS"};
  if (from == to) return "X";
  int status = -1;
  if (nvml.call("nvmlDeviceGetP2PStatus", from, to, kOverNvlink, &status) && status == kStatusOk) return "NV";
  unsigned level = 0;
  const bool known = nvml.call("nvmlDeviceGetTopologyCommonAncestor", from, to, &level);
  return known && level / 10 < kLevels.size() ? kLevels[level / 10] : "?";
}

}  // namespace

std::vector<int> Gpus::numa_nodes() const {
  std::vector<int> nodes(visible.size());
  std::ranges::transform(visible, nodes.begin(), &Gpu::numa_node);
  return nodes;
}

Gpus read_gpus() {
  const Nvml nvml;
  unsigned count = 0;
  if (!nvml.call("nvmlDeviceGetCount_v2", &count)) return {};
  std::vector<std::string> selectors;
  if (const char* chosen = std::getenv(env::kVisibleGpus)) {  // Set but empty, it hides them all.
    selectors = split(chosen, ',');
  } else {
    for (unsigned index = 0; index < count; ++index) selectors.push_back(std::to_string(index));
  }
  Gpus gpus = {.driver = nvml.text("nvmlSystemGetDriverVersion")};
  std::vector<Device> devices;
  for (const auto& selector : selectors) {
    Device device = find_device(nvml, count, selector);
    if (device == nullptr) break;  // As CUDA does.
    devices.push_back(device);
    gpus.visible.push_back(describe(nvml, device, selector));
  }
  for (size_t index = 0; index < devices.size(); ++index)
    for (Device other : devices)
      gpus.visible[index].links.push_back(link_between(nvml, devices[index], other));
  return gpus;
}

}  // namespace lockstep::cluster
