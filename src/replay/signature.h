#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>
#include <unordered_map>
#include <vector>

namespace lockstep::replay {

using Stack = torch::jit::Stack;

/// A wrapped number, as in `x * 2`, is a constant and not an operand.
inline bool is_operand(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

/// Whether a tensor is no more than strided memory.
bool is_plain(const at::Tensor& tensor);

/// Calls `visit` for each operand in a value, which may be a list.
template <class Visit>
void for_each_operand(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (is_operand(value.toTensor())) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) for_each_operand(element, visit);
  }
}

/// Appends `values` to `stack`, with `operands` in the places of their own.
void push_with(Stack& stack, c10::ArrayRef<c10::IValue> values, const at::Tensor* operands);

/// How many elements lie from a tensor's first to its last.
int64_t extent_of(const at::Tensor& tensor);

/// A tensor of the meta device, with the same dtype, sizes and strides.
at::Tensor form_of(const at::Tensor& tensor);

/// A tensor with the dtype, sizes and strides of `form`, starting at element `offset` of `storage`.
at::Tensor tensor_on(c10::Storage storage, const at::Tensor& form, int64_t offset);

/// While this lives, operations go straight to their kernels, below autograd, autocast and the recorder.
struct Directly {
  c10::impl::ExcludeDispatchKeyGuard guard{
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
      c10::DispatchKeySet({c10::DispatchKey::Fake, c10::DispatchKey::Python})};
};

/// An operation with all about its arguments but the values and addresses of their tensors, and what it then
/// returns.
struct Signature {
  enum class Kind {
    Deferred,
    Composite,  // it only calls other operations
    Metadata,   // it needs no values, like a view
    Bernoulli,  // a dropout mask, which is drawn at once and copied later
    Immediate   // its results or effects cannot be known ahead
  };

  c10::OperatorHandle op;
  Kind kind = Kind::Immediate;
  bool grad_mode = false;
  /// The GPU if it uses one. Its operands are there, but for those of no dimensions.
  at::Device device = at::kCPU;
  /// How far it moves that GPU's default generator.
  uint64_t advance = 0;
  /// With tensors of the meta device for operands. Only a deferred operation has these.
  Stack arguments, results;
  std::vector<at::Tensor> inputs, outputs;
  /// For each input, whether it is written. For each output, the input that it is, or -1 for a new tensor.
  std::vector<bool> written;
  std::vector<int> aliases;
  std::vector<at::Device> output_devices;
};

/// Finds an operation's signature. The first time, it runs the operation on zeros to see what it returns,
/// since only the real kernel knows which strides it will choose.
class Signatures {
 public:
  std::shared_ptr<const Signature> find(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);
  /// How many times find() has met a new one.
  int64_t misses() const { return misses_; }

 private:
  bool describe(const c10::IValue& value);
  bool describe(at::Device device);
  void append(int64_t word) { key_.append(reinterpret_cast<const char*>(&word), sizeof word); }

  std::unordered_map<const void*, std::shared_ptr<const Signature>> by_operation_;
  std::unordered_map<std::string, std::shared_ptr<const Signature>> by_call_;
  std::string key_;
  std::optional<at::Device> gpu_;
  int64_t misses_ = 0;
};

}  // namespace lockstep::replay
