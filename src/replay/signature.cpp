#include "replay/signature.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include <bit>

#include "device/accelerator.h"
#include "kernels/torch_dtype.h"

namespace lockstep::replay {
namespace {

using Kind = Signature::Kind;

// The table starts afresh beyond this. A large model has a few hundred for each shape of batch.
constexpr size_t kMostSignatures = 1 << 15;

c10::DispatchKey key_of(at::Device device) {
  return c10::computeDispatchKey(at::kFloat, at::kStrided, device);
}

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

// What can be told from the operation alone. Deferred means that it depends on the arguments.
Kind kind_of(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  if (!name.starts_with("aten::")) return Kind::Immediate;
  // Autograd takes these apart, unless no argument is a tensor that it sees.
  if (op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
      !op.hasKernelForDispatchKey(c10::DispatchKey::CPU))
    return Kind::Composite;
  // Host code fills such a tensor through its address, as torch::tensor() does.
  if (is_among(name, {"aten::empty", "aten::resize_", "aten::resize_as_", "aten::set_"}))
    return Kind::Immediate;
  if (is_among(name, {"aten::is_same_size", "aten::_has_same_storage_numel", "aten::_fused_sdp_choice"}) ||
      op.hasTag(at::Tag::inplace_view)) {
    return Kind::Metadata;
  }
  if (!schema.returns().empty() && schema.returns()[0].alias_info() != nullptr && !schema.is_mutable())
    return Kind::Metadata;
  if (name == "aten::bernoulli_" && schema.overload_name() == "float") return Kind::Bernoulli;
  // These take offsets into a whole storage.
  if (name.starts_with("aten::as_strided_")) return Kind::Immediate;
  if (op.hasTag(at::Tag::data_dependent_output)) return Kind::Immediate;
  return op.hasTag(at::Tag::dynamic_output_shape) && name != "aten::index" ? Kind::Immediate : Kind::Deferred;
}

// Batch norm's schema does not say that it updates its statistics.
bool is_written(const c10::FunctionSchema& schema, const c10::Argument& argument) {
  if (argument.alias_info() != nullptr) return argument.alias_info()->isWrite();
  return argument.name().starts_with("running_") && !schema.name().ends_with("backward");
}

bool same_form(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && a.strides() == b.strides();
}

bool holds_only_tensors(const c10::IValue& value) {
  return value.isList() ? std::ranges::all_of(value.toListRef(), holds_only_tensors)
                        : value.isTensor() || value.isNone();
}

// A capture cannot hold an operation that waits for the GPU.
void try_on_gpu(Signature& signature, Stack& stack) {
  at::Generator generator = at::globalContext().defaultGenerator(signature.device);
  const uint64_t offset = generator.get_offset();
  const auto rewind = c10::make_scope_exit([&] { generator.set_offset(offset); });
  device::accelerator_for(signature.device).without_waiting([&] { signature.op.callBoxed(stack); });
  signature.advance = generator.get_offset() - offset;
}

Kind try_on_zeros(Signature& signature, c10::ArrayRef<c10::IValue> arguments) {
  const c10::FunctionSchema& schema = signature.op.schema();
  std::vector<at::Tensor> zeros;
  for (size_t i = 0; i < arguments.size(); ++i) {
    for_each_operand(arguments[i], [&](const at::Tensor& tensor) {
      signature.inputs.push_back(form_of(tensor));
      signature.written.push_back(is_written(schema, schema.arguments()[i]));
      zeros.push_back(tensor_on(at::zeros({extent_of(tensor)}, tensor.options()).storage(), tensor, 0));
    });
  }
  const auto is_mask = [](const at::Tensor& index) { return index.element_size() == 1; };
  if (schema.name() == "aten::index" && std::any_of(zeros.begin() + 1, zeros.end(), is_mask))
    return Kind::Immediate;
  Stack stack;
  push_with(stack, arguments, zeros.data());
  try {
    signature.device.is_cpu() ? signature.op.callBoxed(stack) : try_on_gpu(signature, stack);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error&) {
    return Kind::Immediate;  // if the fault is not in the zeros, the real call reports it
  }
  if (!std::ranges::equal(zeros, signature.inputs, same_form) ||
      !std::ranges::all_of(stack, holds_only_tensors))
    return Kind::Immediate;

  const bool is_attention = schema.name().starts_with("aten::_scaled_dot_product");
  size_t views = 0, odd = 0;
  for (const c10::IValue& result : stack) {
    for_each_operand(result, [&](const at::Tensor& tensor) {
      if (!is_plain(tensor)) return void(++odd);
      const auto source =
          std::ranges::find_if(zeros, [&](const auto& zero) { return zero.is_alias_of(tensor); });
      const int alias = source == zeros.end() ? -1 : source - zeros.begin();
      views += alias >= 0 && !(source->is_same(tensor) && signature.written[alias]);
      odd += alias < 0 && (tensor.storage().use_count() > 1 || tensor.storage_offset() != 0);
      signature.outputs.push_back(form_of(tensor));
      // Attention gives the state of its dropout on the host.
      odd += tensor.device() != signature.device && !(is_attention && tensor.dim() == 0);
      signature.aliases.push_back(alias);
      signature.output_devices.push_back(tensor.device());
    });
  }
  if (odd > 0) return Kind::Immediate;
  if (views > 0)
    return views == signature.outputs.size() && !schema.is_mutable() ? Kind::Metadata : Kind::Immediate;
  push_with(signature.arguments, arguments, signature.inputs.data());
  push_with(signature.results, stack, signature.outputs.data());
  return Kind::Deferred;
}

c10::IValue with_operands(const c10::IValue& value, const at::Tensor*& next) {
  if (value.isTensor()) return is_operand(value.toTensor()) ? c10::IValue(*next++) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, with_operands(value.toListRef()[i], next));
  return list;
}

}  // namespace

bool is_plain(const at::Tensor& tensor) {
  const c10::DispatchKeySet below =
      tensor.key_set() - c10::autograd_dispatch_keyset_with_ADInplaceOrView - c10::autocast_dispatch_keyset;
  return (tensor.is_cpu() || tensor.is_cuda() || tensor.is_privateuseone()) &&
         below == c10::DispatchKeySet(key_of(tensor.device())) && kernels::dtype_of(tensor.scalar_type());
}

void push_with(Stack& stack, c10::ArrayRef<c10::IValue> values, const at::Tensor* operands) {
  for (const c10::IValue& value : values) stack.push_back(with_operands(value, operands));
}

int64_t extent_of(const at::Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), 1);
}

at::Tensor form_of(const at::Tensor& tensor) {
  return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

at::Tensor tensor_on(c10::Storage storage, const at::Tensor& form, int64_t offset) {
  const c10::DispatchKey key = key_of(storage.device());
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), key, form.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(form.sizes(), form.strides(), offset);
  return tensor;
}

std::shared_ptr<const Signature> Signatures::find(const c10::OperatorHandle& op,
                                                  c10::ArrayRef<c10::IValue> arguments) {
  const auto general = [&] { return std::make_shared<Signature>(Signature{.op = op, .kind = kind_of(op)}); };
  std::shared_ptr<const Signature>& known = by_operation_[&op.schema()];
  if (!known || known->op != op) known = general();
  if (known->kind != Kind::Deferred && known->kind != Kind::Bernoulli) return known;

  key_.clear();
  gpu_.reset();
  append(reinterpret_cast<intptr_t>(known.get()));
  append(at::GradMode::is_enabled());
  append(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
  if (!std::ranges::all_of(arguments, [&](const c10::IValue& value) { return describe(value); }))
    return std::make_shared<Signature>(Signature{.op = op});
  if (known->kind == Kind::Bernoulli && !gpu_) return known;
  // Host code may save or set a generator's state between two operations, as checkpointing does. Only that of
  // a GPU's default one can be moved ahead of the operation.
  const bool is_random =
      op.hasTag(at::Tag::nondeterministic_seeded) && !op.schema().name().ends_with("_for_cpu");
  if (is_random && (!gpu_ || std::ranges::any_of(arguments, &c10::IValue::isGenerator)))
    return std::make_shared<Signature>(Signature{.op = op});
  if (const auto found = by_call_.find(key_); found != by_call_.end()) return found->second;

  ++misses_;
  if (by_call_.size() == kMostSignatures) by_call_.clear();
  const Directly directly;
  const std::shared_ptr<Signature> signature = general();
  signature->device = gpu_.value_or(at::kCPU);
  signature->grad_mode = at::GradMode::is_enabled();
  signature->kind = try_on_zeros(*signature, arguments);
  return by_call_[key_] = signature;
}

bool Signatures::describe(at::Device device) {
  key_.push_back(static_cast<char>(device.type()));
  if (device.is_cpu()) return true;
  if (!device.is_cuda() && !device.is_privateuseone()) return false;
  if (!device.has_index()) device = c10::impl::VirtualGuardImpl(device.type()).getDevice();
  key_.push_back(device.index());
  return std::exchange(gpu_, device).value_or(device) == device;
}

// Returns false for a value that a tape cannot hold.
bool Signatures::describe(const c10::IValue& value) {
  const auto tagged = [&](char tag, int64_t word) {
    key_.push_back(tag);
    append(word);
    return true;
  };
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined()) return tagged('u', 0);
    if (!is_plain(tensor) || !describe(tensor.device())) return false;
    tagged(is_operand(tensor) ? 't' : 'w', tensor.dim() << 8 | static_cast<int64_t>(tensor.scalar_type()));
    if (!is_operand(tensor))
      key_.append(static_cast<const char*>(tensor.const_data_ptr()), tensor.itemsize());
    for (const at::IntArrayRef words : {tensor.sizes(), tensor.strides()})
      key_.append(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t));
    return true;
  }
  if (value.isInt()) return tagged('i', value.toInt());
  if (value.isNone()) return tagged('n', 0);
  if (value.isBool()) return tagged('b', value.toBool());
  if (value.isDouble()) return tagged('d', std::bit_cast<int64_t>(value.toDouble()));
  if (value.isDevice()) return describe(value.toDevice());
  if (value.isGenerator()) return tagged('g', 0);  // only an operation that draws at once has one
  if (value.isString()) {
    tagged('s', std::ssize(value.toStringRef()));
    key_ += value.toStringRef();
    return true;
  }
  return value.isList() && tagged('l', std::ssize(value.toListRef())) &&
         std::ranges::all_of(value.toListRef(),
                             [&](const c10::IValue& element) { return describe(element); });
}

}  // namespace lockstep::replay
