#include <c10/core/impl/VirtualGuardImpl.h>
#include <fmt/format.h>

#include "cluster/gpus.h"
#include "device/accelerator.h"
#include "lockstep/device.h"

namespace lockstep {
namespace {

at::Device own_device(const Group& group, std::string_view choice) {
  // Unlike LibTorch's own test, this does not load CUDA's libraries, which takes seconds.
  if (choice == "auto" && cluster::read_gpus().visible.empty()) return at::kCPU;
  at::Device device = at::kCUDA;
  try {
    if (choice != "auto") device = at::Device(std::string(choice));
  } catch (const c10::Error&) {
    throw InputError(fmt::format("there is no device {:?}: choose auto, cpu, cuda or cuda:N", choice));
  }
  if (device.is_cpu()) return at::kCPU;
  const int count = device::accelerator_for(device).device_count();
  if (device.index() >= count)
    throw InputError(fmt::format("there is no {}, as {} such devices are visible", device.str(), count));
  if (!device.has_index()) device.set_index(static_cast<at::DeviceIndex>(group.local_rank() % count));
  return device;
}

}  // namespace

at::Device pick_device(const Group& group, std::string_view choice) {
  at::Device device = at::kCPU;
  std::string problem;
  try {
    device = own_device(group, choice);
  } catch (const InputError& error) {
    problem = error.what();
  }
  const std::vector<std::string> problems = group.all_gather_strings(problem);
  const auto first = std::ranges::find_if_not(problems, &std::string::empty);
  if (first != problems.end()) {
    const std::string text =
        fmt::format("rank {} cannot use the device {}: {}", first - problems.begin(), choice, *first);
    if (choice != "auto") throw InputError(text);
    if (group.rank() == 0) fmt::print(stderr, "lockstep: using the CPU, as {}\n", text);
  }
  if (std::ranges::count(group.all_gather_strings(device.is_cpu() ? "cpu" : ""), "cpu") > 0 &&
      choice == "auto")
    return at::kCPU;
  if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
  return device;
}

}  // namespace lockstep
