#include "replay/recorder.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <c10/core/impl/COW.h>
#include <c10/util/ScopeExit.h>

#include <torch/library.h>

#include "kernels/torch_dtype.h"
#include "lockstep/error.h"
#include "replay/pause.h"
#include "replay/storage.h"

namespace lockstep::replay {
namespace {

using Role = Buffer::Role;

// LibTorch reserves this key, just below autograd, for libraries whose tensors have no memory.
constexpr c10::DispatchKey kKey = c10::DispatchKey::Fake;
constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER, kKey);

// Null also while the recorder itself is at work, and under a Pause.
thread_local Recorder* listening = nullptr;

// Later releases of PyTorch have a fallback of their own for the key, in a private table. Ours takes its
// place, and passes on to it whatever comes while no step is being recorded.
c10::KernelFunction displaced_fallback;
std::atomic<int> live_recorders = 0;

c10::impl::AnnotatedKernel& fallback_in(c10::Dispatcher& dispatcher);

template <auto table>
struct Fallbacks {
  friend c10::impl::AnnotatedKernel& fallback_in(c10::Dispatcher& dispatcher) {
    return (dispatcher.*table)[c10::getDispatchTableIndexForDispatchKey(kKey)];
  }
};
template struct Fallbacks<&c10::Dispatcher::backendFallbackKernels_>;

// Memory that from_blob() has borrowed may be gone before the tape runs, and a NumPy array may be rewritten.
bool is_borrowed(const at::Tensor& tensor) {
  static const c10::DeleterFnPtr of_from_blob =
      c10::InefficientStdFunctionContext::makeDataPtr(nullptr, [](void*) {}, at::kCPU).get_deleter();
  const c10::Storage& storage = tensor.storage();
  if (storage.resizable() || tensor.numel() == 0) return false;
  const c10::DataPtr& memory = memory_of(storage);
  const bool may_be_an_array = storage.allocator() != nullptr || memory.get_deleter() == of_from_blob;
  return memory.get_context() == nullptr || (may_be_an_array && tensor.nbytes() == storage.nbytes());
}

}  // namespace

at::Tensor bytes_of(const Port& port, int64_t count) {
  std::byte* first = static_cast<std::byte*>(memory_of(port.storage).get()) + port.byte_offset;
  const at::Device device = port.storage.device();
  return at::from_blob(
      first, {count}, [storage = port.storage](void*) {}, at::dtype(at::kByte).device(device), device);
}

bool Recorder::is_available() {
  static const bool registered = [] {
    c10::impl::AnnotatedKernel& earlier = fallback_in(c10::Dispatcher::singleton());
    if (earlier.kernel.isValid() && earlier.debug.find("FakeFallbackKernel") == std::string::npos)
      return false;
    displaced_fallback = std::exchange(earlier.kernel, {});
    static torch::Library library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
    library.fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
    return true;
  }();
  return registered;
}

Recorder::Recorder(Signatures& signatures, at::Device& device, Run run, std::span<const at::Tensor> inputs)
    : signatures_(signatures), run_(std::move(run)), device_(device), include_(kKey) {
  if (!device.is_cpu()) random_.watch(device);
  if (listening != nullptr) throw InputError("a step with replay cannot run inside another");
  for (const at::Tensor& input : inputs) {
    if (!input.defined() || !input.has_storage()) continue;
    inputs_.push_back(input.storage());
    guard(input, /*written=*/false);
  }
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  listening = this;
  ++live_recorders;
}

Recorder::~Recorder() {
  --live_recorders;
  listening = nullptr;
  c10::AutogradState::get_tls_state().set_multithreading_enabled(was_multithreaded_);
  clear();
}

void Recorder::intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  if (live_recorders == 0 && displaced_fallback.isValid())
    return displaced_fallback.callBoxed(op, keys, stack);
  Recorder* self = std::exchange(listening, nullptr);
  const auto resume = c10::make_scope_exit([&] { listening = self; });
  if (self == nullptr) return op.redispatchBoxed(keys & kBelow, stack);

  using enum Signature::Kind;
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  std::shared_ptr<const Signature> signature = self->signatures_.find(op, arguments);
  const Signature::Kind kind = signature->kind;
  if (kind == Deferred && self->defer(std::move(signature), *stack)) return;
  if (kind == Bernoulli && self->draw_mask(*stack)) return;
  if ((kind != Metadata && kind != Composite) || keys.has(c10::DispatchKey::Python))
    self->make_way_for(op, arguments);
  if (kind == Composite) listening = self;
  const c10::impl::ExcludeDispatchKeyGuard not_again(kind == Composite ? c10::DispatchKeySet()
                                                                       : c10::DispatchKeySet(kKey));
  op.redispatchBoxed(keys & kBelow, stack);
}

bool Recorder::defer(std::shared_ptr<const Signature> signature, Stack& stack) {
  if (signature->device != device_) {
    if (signature->device.is_cpu()) return false;
    divide("a move to another device");
    random_.watch(device_ = signature->device);
  }
  if (signature->advance > 0 && !random_.can_defer()) divide("a change to the generator");
  c10::SmallVector<at::Tensor, 8> inputs, outputs;
  for (const c10::IValue& argument : torch::jit::last(stack, signature->arguments.size()))
    for_each_operand(argument, [&](const at::Tensor& tensor) { inputs.push_back(tensor); });
  c10::SmallVector<Place, 8> places;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto holds_it = [&](const c10::Storage& storage) { return is_same(storage, inputs[i].storage()); };
    if (is_borrowed(inputs[i]) && std::ranges::none_of(inputs_, holds_it)) {
      if (signature->written[i]) return false;
      const Directly directly;
      const at::Tensor all = inputs[i].as_strided({extent_of(inputs[i])}, {1});
      inputs[i] = tensor_on(all.clone().storage(), inputs[i], 0);
    }
    const std::optional<Place> place = place_of(inputs[i], signature->written[i]);
    // A capture would keep the value of a number on the host.
    if (!place || (inputs[i].device() != device_ && tape_.buffers[place->buffer].role == Role::External))
      return false;
    places.push_back(*place);
  }
  for (size_t i = 0; i < signature->outputs.size(); ++i) {
    if (const int alias = signature->aliases[i]; alias >= 0) {
      outputs.push_back(inputs[alias]);
      places.push_back(Place(places[alias]));
      continue;
    }
    const at::Tensor& form = signature->outputs[i];
    const Buffer buffer{*kernels::dtype_of(form.scalar_type()), extent_of(form)};
    c10::Storage storage = empty_storage(buffer.bytes(), signature->output_devices[i]);
    seal(storage);
    outputs.push_back(tensor_on(storage, form, 0));
    places.push_back({add(buffer, {std::move(storage)}), 0});
  }
  if (signature->advance > 0) random_.defer(signature->advance);
  tape_.places.insert(tape_.places.end(), places.begin(), places.end());
  torch::jit::drop(stack, signature->arguments.size());
  push_with(stack, signature->results, outputs.data());
  tape_.calls.push_back(std::move(signature));
  return true;
}

bool Recorder::draw_mask(Stack& stack) {
  const auto arguments = torch::jit::last(stack, 3);
  const at::Tensor self = arguments[0].toTensor();
  const Draw draw{arguments[2].toOptional<at::Generator>().value_or(at::detail::getDefaultCPUGenerator()),
                  arguments[1].toDouble(), self.numel()};
  if (!device_.is_cpu() || !self.is_non_overlapping_and_dense() || draw.count == 0 ||
      !(draw.p >= 0 && draw.p <= 1))
    return false;
  const c10::Storage mask = random_.draw(draw);
  events_.draws.emplace_back(draw, mask.getWeakStorageImpl());
  static const auto copy = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
  const at::Tensor form = at::detail::empty_strided_meta(self.sizes(), self.strides(), at::kBool);
  torch::jit::drop(stack, 3);
  torch::jit::push(stack, self, tensor_on(mask, form, 0), false);
  listening = this;
  intercept(copy, self.key_set(), &stack);
  return true;
}

// Readies memory for an operation that runs at once.
void Recorder::make_way_for(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const c10::FunctionSchema& schema = op.schema();
  if (schema.name() == "aten::empty") return;
  events_.unrepeatable = true;
  events_.irreversible |= !schema.name().starts_with("aten::");
  bool needs_values = !schema.name().starts_with("aten::");
  for (const c10::IValue& argument : arguments)
    for_each_operand(argument, [&](const at::Tensor& tensor) { needs_values |= depends_on_tape(tensor); });
  if (needs_values && schema.name() != "aten::rand_like" && schema.name() != "aten::randn_like")
    divide(schema.name());

  const Directly directly;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (events_.irreversible || !schema.is_mutable({c10::SchemaArgType::input, i})) continue;
    for_each_operand(arguments[i], [&](const at::Tensor& tensor) {
      if (!tensor.key_set().has(c10::DispatchKey::Python)) {
        earlier_values_.emplace_back(tensor.alias(), tensor.clone());
      } else if (!tensor.has_storage() || !tensor.storage().device().is_meta()) {
        events_.irreversible = true;  // only its class can copy it. A fake tensor has nothing to lose
      }
    });
  }
}

bool Recorder::depends_on_tape(const at::Tensor& tensor) const {
  return !is_plain(tensor) || buffers_of_.count(tensor.storage().unsafeGetStorageImpl()) > 0 ||
         std::ranges::any_of(inputs_,
                             [&](const c10::Storage& input) { return is_same(input, tensor.storage()); });
}

// Runs the tape before its end, and keeps what that overwrites.
void Recorder::divide(const std::string& reason) {
  if (events_.divider.empty() && !tape_.calls.empty()) events_.divider = reason;
  events_.unrepeatable |= !tape_.calls.empty();
  const Directly directly;
  for (size_t i = 0; i < ports_.size() && !events_.irreversible; ++i) {
    if (!written_[i] || tape_.buffers[i].role != Role::External) continue;
    const at::Tensor bytes = bytes_of(ports_[i], tape_.buffers[i].bytes());
    earlier_values_.emplace_back(bytes, bytes.clone());
  }
  flush();
}

int Recorder::add(const Buffer& buffer, Port port) {
  const int index = static_cast<int>(ports_.size());
  buffers_of_[port.storage.unsafeGetStorageImpl()].push_back(index);
  tape_.buffers.push_back(buffer);
  ports_.push_back(std::move(port));
  written_.push_back(false);
  return index;
}

// An external buffer is the range that a tensor spans, not its whole storage. So a batch may lie anywhere in
// a data set, and the parameters of one bucket do not depend on each other. Gives nothing if the tape could
// not then tell that two tensors overlap.
std::optional<Place> Recorder::place_of(const at::Tensor& tensor, bool written) {
  const Buffer wanted{*kernels::dtype_of(tensor.scalar_type()), extent_of(tensor), Role::External};
  const int64_t begin = tensor.storage_offset() * tensor.element_size(), end = begin + wanted.bytes();
  std::optional<Place> place;
  for (const int index : buffers_of_[tensor.storage().unsafeGetStorageImpl()]) {
    const Buffer& buffer = tape_.buffers[index];
    const int64_t first = ports_[index].byte_offset, last = first + buffer.bytes();
    if (!place && buffer.dtype == wanted.dtype && begin >= first && (end <= last || begin == end)) {
      place = {index, (begin - first) / tensor.element_size()};
    } else if (buffer.role != Role::External ||
               (begin < last && first < end && (written || written_[index]))) {
      return std::nullopt;
    }
  }
  const bool is_new = !place;
  if (is_new) place = {add(wanted, {tensor.storage(), begin}), 0};
  if (tape_.buffers[place->buffer].role == Role::External &&
      (is_new || (written && !written_[place->buffer])))
    guard(tensor, written);
  if (written) written_[place->buffer] = true;
  return place;
}

// Seals memory that was there before, unless other threads may be at work on other parts of it.
void Recorder::guard(const at::Tensor& tensor, bool written) {
  const c10::Storage& storage = tensor.storage();
  if (written && c10::impl::cow::is_cow_data_ptr(memory_of(storage))) {
    unseal(storage);
    storage.mutable_data();  // takes a copy of its own
  }
  if (storage.allocator() == nullptr || !(written || tensor.nbytes() == storage.nbytes())) return;
  seal(storage);
  sealed_.push_back(storage);
}

void Recorder::flush() {
  const auto start_afresh = c10::make_scope_exit([&] { clear(); });
  if (tape_.calls.empty()) return;
  for (size_t i = 0; i < ports_.size(); ++i) {
    Buffer& buffer = tape_.buffers[i];
    const c10::Storage& storage = ports_[i].storage;
    if (buffer.role != Role::External) {
      if (storage.use_count() > 1) buffer.role = Role::Output;
    } else if (buffer.size > 0 &&
               (memory_of(storage).get() == nullptr ||
                ports_[i].byte_offset + buffer.bytes() > static_cast<int64_t>(storage.nbytes()))) {
      throw InputError(
          "a tensor that the step uses has no memory: it was freed, or is from a step that failed");
    }
  }
  tape_.threads = at::get_num_threads();
  tape_.device = device_;
  random_.catch_up([&] { run_(std::move(tape_), ports_); });
}

void Recorder::clear() {
  for (const c10::Storage& storage : sealed_) {
    if (memory_of(storage).get() != nullptr || storage.nbytes() == 0) unseal(storage);
  }
  sealed_.clear();
  tape_ = {};
  ports_.clear();
  written_.clear();
  buffers_of_.clear();
}

void Recorder::finish() {
  events_.unrepeatable |= random_.was_disturbed();
  listening = nullptr;
  flush();
}

void Recorder::undo() {
  listening = nullptr;
  clear();
  const Directly directly;
  for (; !earlier_values_.empty(); earlier_values_.pop_back())
    earlier_values_.back().first.copy_(earlier_values_.back().second);
  random_.restore();
}

Pause::Pause() : recorder_(listening) {
  if (recorder_ == nullptr) return;
  listening = nullptr;
  auto go_on = c10::make_scope_exit([&] { listening = recorder_; });
  recorder_->events_.irreversible = recorder_->events_.unrepeatable = true;
  recorder_->flush();
  go_on.release();
}

Pause::~Pause() {
  if (recorder_ != nullptr) listening = recorder_;
}

}  // namespace lockstep::replay
