// The simulated device as Lockstep sees it. Its kernels do on the host what CUDA's do in each thread.

#include <c10/util/ScopeExit.h>

#include "device/accelerator.h"
#include "lockstep/group.h"
#include "support/simulated_gpu.h"

namespace lockstep::testing {
namespace {

template <class... Pointers>
void move_to_host(Pointers&... pointers) {
  ((pointers = SimulatedGpu::on_host(pointers)), ...);
}

at::Tensor host_view(const at::Tensor& dense) {
  return at::from_blob(SimulatedGpu::on_host(dense.data_ptr()), dense.sizes(), dense.dtype());
}

class Link : public device::Link {
 public:
  explicit Link(const device::LinkOptions& options) : group_(options.store, options.rank, options.size) {}

  void broadcast(at::Tensor tensor, int root) override { group_.broadcast(host_view(tensor), root); }
  void reduce(at::Tensor tensor, ReduceOp op, int root) override {
    root < 0 ? group_.all_reduce(host_view(tensor), op) : group_.reduce(host_view(tensor), root, op);
  }
  void all_gather(at::Tensor whole, at::Tensor part) override {
    group_.all_gather(host_view(whole), host_view(part));
  }
  void reduce_scatter(at::Tensor part, at::Tensor whole, ReduceOp op) override {
    group_.reduce_scatter(host_view(part), host_view(whole), op);
  }
  void all_to_all(Tensors outputs, Tensors inputs) override {
    for (Tensors* side : {&outputs, &inputs}) std::ranges::transform(*side, side->begin(), host_view);
    group_.all_to_all(outputs, inputs);
  }
  void abort() override { SimulatedGpu::is_stuck = false; }

 private:
  Group group_;
};

class LoopKernel : public compute::Kernel {
 public:
  explicit LoopKernel(const compute::Loop& loop) : kernel_(compute::plan(loop, 1)) {}

  size_t scratch_bytes() const override { return kernel_->scratch_bytes(); }
  void run(compute::Operands operands, std::byte* scratch, int64_t first, int64_t count) const override {
    std::vector own(operands.begin(), operands.end());
    for (std::byte*& operand : own) move_to_host(operand, scratch);
    kernel_->prepare(own, scratch);
    kernel_->run(own, scratch, first, count);
    kernel_->finish(own, scratch);
  }

 private:
  std::unique_ptr<compute::Kernel> kernel_;
};

struct Simulator : device::Accelerator {
  struct Capture : device::Capture {
    explicit Capture(std::function<void()> work) : work(std::move(work)) { ++SimulatedGpu::captures; }
    void launch() override { ++SimulatedGpu::launches, Simulator().without_waiting(work); }

    std::function<void()> work;
  };

  struct Milestone : device::Milestone {
    void reach() override { ++reached; }
    void await() override { TORCH_CHECK(reached > 0, "a milestone was awaited that nothing reaches"); }

    int reached = 0;
  };

  int device_count() override { return 1; }
  int64_t free_bytes() override { return SimulatedGpu::free_bytes; }
  std::unique_ptr<device::Link> connect(const device::LinkOptions& options) override {
    return std::make_unique<Link>(options);
  }
  std::unique_ptr<compute::Kernel> plan(const compute::Loop& loop) override {
    return std::make_unique<LoopKernel>(loop);
  }
  std::unique_ptr<device::Milestone> milestone() override { return std::make_unique<Milestone>(); }
  std::unique_ptr<device::Capture> capture(const std::function<void()>& work,
                                           device::Capture* /*other*/) override {
    return std::make_unique<Capture>(work);
  }

  void update(std::span<const kernels::UpdateJob> jobs) override {
    for (kernels::UpdateJob job : jobs) {
      move_to_host(job.gradients, job.weights, job.target, job.moments[0], job.moments[1], job.moments[2]);

      for (int64_t i = 0; i < job.count; ++i) {
        if (job.dtype == kernels::DType::Float32) job.apply<float>(job.rule.as<float>(), i);
        if (job.dtype == kernels::DType::Float64) job.apply<double>(job.rule, i);
        if (job.dtype == kernels::DType::BFloat16) job.apply<at::BFloat16>(job.rule.as<float>(), i);
        if (job.dtype == kernels::DType::Float16) job.apply<at::Half>(job.rule.as<float>(), i);
      }
    }
  }

  void crop(const kernels::CropJob& given, std::span<const kernels::CropSample> samples) override {
    kernels::CropJob job = given;
    move_to_host(job.images, job.inputs, job.labels, job.targets);
    for (int64_t place = 0; place < std::ssize(samples); ++place) {
      for (int element = 0; element < job.elements(); ++element) job.write(samples[place], place, element);
    }
  }

  void without_waiting(const std::function<void()>& work) override {
    SimulatedGpu::may_wait = false;
    const auto allow = c10::make_scope_exit([] { SimulatedGpu::may_wait = true; });
    work();
  }
};

}  // namespace

void install_simulated_accelerator() {
  static Simulator simulator;
  device::install(at::kPrivateUse1, simulator);
}

}  // namespace lockstep::testing
