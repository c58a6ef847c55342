// The simulated device as LibTorch sees it.

#include "support/simulated_gpu.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/env.h>
#include <torch/library.h>

#include "lockstep/device.h"
#include "replay/signature.h"
#include "replay/storage.h"

namespace lockstep::testing {
namespace {

const at::Device kDevice(at::kPrivateUse1, 0);
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK_WITH(OutOfMemoryError, std::cmp_less_equal(bytes, SimulatedGpu::free_bytes.load()),
                     "the simulated GPU is out of memory");
    void* memory = c10::alloc_cpu(bytes + 1);
    std::memset(memory, 0xff, bytes);
    return {static_cast<char*>(memory) + SimulatedGpu::kMark, memory, c10::free_cpu, kDevice};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(SimulatedGpu::on_host(to), SimulatedGpu::on_host(from), bytes);
  }
} allocator;

struct Streams : c10::impl::NoOpDeviceGuardImpl<at::kPrivateUse1> {
  c10::Device exchangeDevice(c10::Device /*device*/) const override { return kDevice; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Stream getStream(c10::Device /*device*/) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, kDevice);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    return getStream(device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    *event = &SimulatedGpu::is_stuck;  // any handle, as LibTorch may take an event with none for done
  }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return !SimulatedGpu::is_stuck; }
  void synchronizeEvent(void* /*event*/) const override {}
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override {}
} streams;

// As CUDA's, it is a seed and an offset.
struct Generator : c10::GeneratorImpl {
  Generator() : GeneratorImpl(kDevice, kKeys) {}
  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state[0]; }
  uint64_t seed() override { return state[0]; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  void set_state(const c10::TensorImpl& bytes) override {
    std::memcpy(state.data(), bytes.data(), sizeof state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return at::from_blob(const_cast<uint64_t*>(state.data()), {sizeof state}, at::kByte)
        .clone()
        .getIntrusivePtr();
  }
  GeneratorImpl* clone_impl() const override { return nullptr; }

  std::array<uint64_t, 2> state = {};
};

struct Hooks : at::PrivateUse1HooksInterface {
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override { return generator; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }

  at::Generator generator = at::make_generator<Generator>();
};

void note_wait() {
  TORCH_CHECK(SimulatedGpu::may_wait, "this operation waits for the simulated GPU");
  ++SimulatedGpu::waits;
}

at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  const c10::Storage& storage = tensor.storage();
  c10::DataPtr memory(SimulatedGpu::on_host(replay::memory_of(storage).get()), at::kCPU);
  return replay::tensor_on({c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(memory)}, tensor,
                           tensor.storage_offset());
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout> /*layout*/ = {}, std::optional<at::Device> /*device*/ = {},
                         std::optional<bool> /*pinned*/ = {}) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, c10::dtype_or_default(dtype));
}

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

const at::Tensor& resize_to(const at::Tensor& self, at::IntArrayRef sizes,
                            std::optional<at::MemoryFormat> format) {
  const at::Tensor fresh = empty(sizes, self.scalar_type(), {}, {}, {}, format);
  if (self.numel() < fresh.numel()) self.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
  if (self.sizes() != sizes)
    self.unsafeGetTensorImpl()->set_sizes_and_strides(fresh.sizes(), fresh.strides());
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter)
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (from.device() != to.device() && !non_blocking) note_wait();
  on_host(to).copy_(on_host(from));
  return to;
}

// Runs the CPU's kernel on the same memory.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const replay::Directly directly;
  const std::string& name = op.schema().name();
  if (op.hasTag(at::Tag::data_dependent_output) || name == "aten::nonzero") note_wait();
  std::vector<at::Tensor> own, aliases;
  const torch::jit::Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  for (const c10::IValue& argument : arguments) {
    replay::for_each_operand(argument, [&](const at::Tensor& tensor) {
      TORCH_CHECK(!tensor.is_cpu() || tensor.dim() == 0, name, " was given tensors on two devices");
      own.push_back(tensor), aliases.push_back(tensor.numel() == 0 && op.schema().is_mutable()
                                                   ? at::empty(tensor.sizes(), tensor.dtype())
                                                   : on_host(tensor));
    });
  }
  torch::jit::Stack values;
  replay::push_with(values, arguments, aliases.data());
  for (c10::IValue& value : values) value = value.isDevice() ? at::Device(at::kCPU) : value;

  at::Generator cpu = at::detail::getDefaultCPUGenerator(),
                gpu = at::globalContext().defaultGenerator(kDevice);
  const bool is_random = op.hasTag(at::Tag::nondeterministic_seeded);
  const at::Tensor cpu_state = is_random ? cpu.get_state() : at::Tensor();
  if (is_random)
    cpu.set_current_seed(gpu.current_seed() * 1000003 + gpu.get_offset()),
        gpu.set_offset(gpu.get_offset() + 4);
  op.callBoxed(values);
  if (is_random) cpu.set_state(cpu_state);
  for (size_t i = 0; i < own.size(); ++i) {
    if (own[i].sizes() != aliases[i].sizes())
      on_host(resize_to(own[i], aliases[i].sizes(), {})).copy_(aliases[i]);
  }

  std::vector<at::Tensor> results;
  for (const c10::IValue& value : values) {
    replay::for_each_operand(value, [&](const at::Tensor& result) {
      const size_t source =
          std::ranges::find_if(aliases, [&](const auto& alias) { return alias.is_alias_of(result); }) -
          aliases.begin();
      if (source == own.size()) {
        results.push_back(empty_strided(result.sizes(), result.strides(), result.scalar_type()));
        on_host(results.back()).copy_(result);
      } else {
        results.push_back(op.schema().is_mutable()
                              ? own[source]
                              : replay::tensor_on(own[source].storage(), result, result.storage_offset()));
      }
    });
  }
  replay::push_with(*stack, values, results.data());
}

void register_with_libtorch() {
  c10::register_privateuse1_backend("simulated");
  c10::SetAllocator(at::kPrivateUse1, &allocator);
  static const c10::impl::DeviceGuardImplRegistrar registrar(at::kPrivateUse1, &streams);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  static torch::Library all(torch::Library::IMPL, "_", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  static torch::Library aten(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  all.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("resize_", resize_to);
  aten.impl("_copy_from", copy_from);
  // So that a module can be moved here, as it can to CUDA.
  aten.impl("_has_compatible_shallow_copy_type", +[](const at::Tensor&, const at::Tensor&) { return true; });
  // These would otherwise be taken apart into operations that only other devices have.
  for (const char* name :
       {"convolution", "convolution_backward", "arange", "native_layer_norm", "cat", "mean.dim"})
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

}  // namespace

at::Device SimulatedGpu::device() {
  static std::once_flag once;
  std::call_once(once, [] { register_with_libtorch(), install_simulated_accelerator(); });
  return kDevice;
}

bool gpu_is_simulated() { return c10::utils::get_env("LOCKSTEP_TEST_DEVICE") != "cuda"; }

// Autograd counts the devices at its first backward pass.
const bool kRegistered = gpu_is_simulated() && SimulatedGpu::device().has_index();

at::Device gpu() { return gpu_is_simulated() ? SimulatedGpu::device() : pick_device(Group(), "cuda"); }

}  // namespace lockstep::testing
