#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "cuda/kernels.h"
#include "cuda/parts.h"
#include "lockstep/error.h"

namespace lockstep::cuda {
namespace {

using c10::cuda::getCurrentCUDAStream;

class Graph final : public device::Capture {
 public:
  Graph(const std::function<void()>& work, Graph* other) {
    // Other threads, such as NCCL's and the loader's, go on using the GPU meanwhile.
    graph_.capture_begin(other != nullptr ? other->graph_.pool() : at::cuda::MempoolId_t{0, 0},
                         cudaStreamCaptureModeThreadLocal);
    try {
      work();
    } catch (...) {
      // The first error says more than that which ending a broken capture throws.
      const std::exception_ptr first = std::current_exception();
      try {
        graph_.capture_end();
      } catch (const c10::Error&) {
        std::rethrow_exception(first);
      }
      throw;
    }
    graph_.capture_end();
  }

  void launch() override { graph_.replay(); }

 private:
  at::cuda::CUDAGraph graph_;
};

class Event final : public device::Milestone {
 public:
  Event() { C10_CUDA_CHECK(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming)); }
  Event(const Event&) = delete;
  ~Event() override { cudaEventDestroy(event_); }

  void reach() override {
    const bool is_capturing =
        c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
    C10_CUDA_CHECK(cudaEventRecordWithFlags(event_, getCurrentCUDAStream(),
                                            is_capturing ? cudaEventRecordExternal : cudaEventRecordDefault));
  }
  void await() override { C10_CUDA_CHECK(cudaStreamWaitEvent(getCurrentCUDAStream(), event_)); }

 private:
  cudaEvent_t event_ = nullptr;
};

class Cuda final : public device::Accelerator {
 public:
  int device_count() override {
    int count = 0;
    if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
      cudaGetLastError();
      throw InputError(fmt::format("CUDA finds no GPU ({}): check nvidia-smi and CUDA_VISIBLE_DEVICES",
                                   cudaGetErrorString(status)));
    }
    at::globalContext().lazyInitDevice(at::kCUDA);
    return count;
  }

  int64_t free_bytes() override {
    size_t free = 0, total = 0;
    C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
    return static_cast<int64_t>(free);
  }

  std::unique_ptr<device::Link> connect(const device::LinkOptions& options) override {
    return connect_nccl(options);
  }
  std::unique_ptr<compute::Kernel> plan(const compute::Loop& loop) override { return compile_loop(loop); }

  void update(std::span<const kernels::UpdateJob> jobs) override {
    launch_updates(jobs, getCurrentCUDAStream());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }

  void crop(const kernels::CropJob& job, std::span<const kernels::CropSample> samples) override {
    launch_crops(job, samples, getCurrentCUDAStream());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }

  std::unique_ptr<device::Capture> capture(const std::function<void()>& work,
                                           device::Capture* other) override {
    return std::make_unique<Graph>(work, static_cast<Graph*>(other));
  }

  std::unique_ptr<device::Milestone> milestone() override { return std::make_unique<Event>(); }

  void without_waiting(const std::function<void()>& work) override {
    c10::cuda::WarningState& state = c10::cuda::warning_state();
    const auto restore = c10::make_scope_exit(
        [&state, before = state.get_sync_debug_mode()] { state.set_sync_debug_mode(before); });
    state.set_sync_debug_mode(c10::cuda::SyncDebugMode::L_ERROR);
    work();
  }
};

Cuda accelerator;
const bool kInstalled = (device::install(at::kCUDA, accelerator), true);

}  // namespace
}  // namespace lockstep::cuda
