#include "device/accelerator.h"

#include <c10/util/env.h>
#include <dlfcn.h>
#include <fmt/format.h>
#include <unistd.h>

#include <filesystem>

#include "lockstep/error.h"

namespace lockstep::device {
namespace {

std::array<std::atomic<Accelerator*>, c10::COMPILE_TIME_MAX_DEVICE_TYPES> accelerators;

// The module lies beside this library, and installs itself as it is loaded. Gives why it cannot be, if so.
std::string load_cuda_module() {
  Dl_info self{};
  dladdr(&accelerators, &self);
  const auto path = std::filesystem::path(self.dli_fname).replace_filename("liblockstep_cuda.so");
  if (!std::filesystem::exists(path))
    return "this Lockstep was built without CUDA: build it where nvcc is on the PATH, with a CUDA build of "
           "torch";
  return dlopen(path.c_str(), RTLD_NOW) != nullptr
             ? ""
             : fmt::format("cannot load Lockstep's CUDA module: {}", dlerror());
}

// LibTorch decides for good whether it has CUDA the first time that it wonders, as in manual_seed(). So where
// there is a GPU, on Linux or under Windows, its libraries are loaded before main(). That does not start
// CUDA.
const bool kLoadedAhead = (access("/dev/nvidiactl", F_OK) == 0 || access("/dev/dxg", F_OK) == 0) &&
                          c10::utils::get_env("CUDA_VISIBLE_DEVICES") != "" && load_cuda_module().empty();

}  // namespace

Accelerator& accelerator_for(at::Device device) {
  std::atomic<Accelerator*>& accelerator = accelerators[static_cast<size_t>(device.type())];
  if (accelerator == nullptr && device.is_cuda()) {
    if (const std::string problem = load_cuda_module(); !problem.empty()) throw InputError(problem);
  }
  if (accelerator == nullptr)
    throw InputError(fmt::format("Lockstep works on CPUs and CUDA GPUs, not on {}", device.str()));
  return *accelerator;
}

void install(at::DeviceType type, Accelerator& accelerator) {
  accelerators[static_cast<size_t>(type)] = &accelerator;
}

}  // namespace lockstep::device
