#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <nvrtc.h>

#include <future>
#include <map>
#include <semaphore>

#include "cuda/parts.h"
#include "device/loop_source.h"
#include "lockstep/error.h"

namespace lockstep::cuda {
namespace {

// More compilations than this at once would only take memory.
constexpr int kMostCompiling = 16;

void check(nvrtcResult result) {
  if (result != NVRTC_SUCCESS) throw Error(fmt::format("NVRTC failed: {}", nvrtcGetErrorString(result)));
}

// The functions of one text.
class Module {
 public:
  Module(const std::string& text, int capability) {
    static std::counting_semaphore<> turns(kMostCompiling);
    turns.acquire();
    binary_ = std::async(std::launch::async, [text, capability] {
      const auto next = c10::make_scope_exit([] { turns.release(); });
      return compile_source(text, capability);
    });
  }
  Module(const Module&) = delete;
  ~Module() {
    if (library_ != nullptr) cudaLibraryUnload(library_);
  }

  cudaKernel_t function(const char* name) {
    std::call_once(loaded_, [&] {
      C10_CUDA_CHECK(
          cudaLibraryLoadData(&library_, binary_.get().data(), nullptr, nullptr, 0, nullptr, nullptr, 0));
    });
    cudaKernel_t kernel = nullptr;
    C10_CUDA_CHECK(cudaLibraryGetKernel(&kernel, library_, name));
    return kernel;
  }

 private:
  std::shared_future<std::string> binary_;
  std::once_flag loaded_;
  cudaLibrary_t library_ = nullptr;
};

std::shared_ptr<Module> module_for(const std::string& text) {
  static std::mutex mutex;
  static std::map<std::pair<int, std::string>, std::weak_ptr<Module>> modules;
  const cudaDeviceProp& gpu = *at::cuda::getCurrentDeviceProperties();
  const int capability = 10 * gpu.major + gpu.minor;
  const std::scoped_lock lock(mutex);
  std::erase_if(modules, [](const auto& item) { return item.second.expired(); });
  std::weak_ptr<Module>& known = modules[{capability, text}];
  std::shared_ptr<Module> module = known.lock();
  if (!module) known = module = std::make_shared<Module>(text, capability);
  return module;
}

class LoopKernel final : public compute::Kernel {
 public:
  explicit LoopKernel(const compute::Loop& loop) : source_(loop), module_(module_for(source_.text)) {}

  size_t scratch_bytes() const override { return source_.scratch_bytes; }

  void run(compute::Operands operands, std::byte* scratch, int64_t /*first*/,
           int64_t /*count*/) const override {
    std::vector<void*> arguments;
    for (std::byte* const& operand : operands)
      arguments.push_back(static_cast<void*>(const_cast<std::byte**>(&operand)));
    arguments.push_back(static_cast<void*>(&scratch));
    const auto launch = [&](const char* name, dim3 grid) {
      C10_CUDA_CHECK(cudaLaunchKernel(reinterpret_cast<const void*>(module_->function(name)), grid,
                                      device::LoopSource::kThreads, arguments.data(), 0,
                                      c10::cuda::getCurrentCUDAStream()));
    };
    launch("run", dim3(source_.blocks, source_.parts));
    if (source_.parts > 1) launch("fold", source_.fold_blocks);
  }

 private:
  device::LoopSource source_;
  std::shared_ptr<Module> module_;
};

}  // namespace

std::string compile_source(const std::string& text, int capability) {
  nvrtcProgram program = nullptr;
  check(nvrtcCreateProgram(&program, text.c_str(), "loop.cu", 0, nullptr, nullptr));
  const auto destroy = c10::make_scope_exit([&] { nvrtcDestroyProgram(&program); });
  const auto fetch = [&](auto size_of, auto contents) {
    size_t size = 0;
    check(size_of(program, &size));
    std::string bytes(size, '\0');
    check(contents(program, bytes.data()));
    return bytes;
  };
  const std::string architecture = fmt::format("--gpu-architecture=sm_{}", capability);
  if (const char* option = architecture.c_str(); nvrtcCompileProgram(program, 1, &option) != NVRTC_SUCCESS)
    throw Error("NVRTC cannot compile a fused loop: " + fetch(nvrtcGetProgramLogSize, nvrtcGetProgramLog));
  return fetch(nvrtcGetCUBINSize, nvrtcGetCUBIN);
}

std::unique_ptr<compute::Kernel> compile_loop(const compute::Loop& loop) {
  return std::make_unique<LoopKernel>(loop);
}

}  // namespace lockstep::cuda
