#include "comm/tensors.h"

#include <ATen/MemoryOverlap.h>
#include <fmt/format.h>

#include "device/accelerator.h"
#include "kernels/torch_dtype.h"
#include "lockstep/error.h"

namespace lockstep::comm {
namespace {

using kernels::Buffer;
using kernels::DType;

bool overlap(const Buffer& a, const Buffer& b) {
  const auto [a_first, a_end] = a.extent();
  const auto [b_first, b_end] = b.extent();
  return !a.empty() && !b.empty() && a_first < b_end && b_first < a_end;
}

}  // namespace

void Arguments::refuse(std::string_view why) const {
  throw InputError(fmt::format("{} {}", shm::Wording::operation(call_.operation), why));
}

Buffer Arguments::one(const at::Tensor& tensor, Use use) {
  if (!tensor.defined()) refuse("was given an undefined tensor");
  if (!tensor.is_cpu()) device::accelerator_for(tensor.device());
  if (device_.value_or(tensor.device()) != tensor.device())
    refuse(fmt::format("needs one device, but was given tensors on {} and {}", device_->str(),
                       tensor.device().str()));
  device_ = tensor.device();
  if (tensor.layout() != at::kStrided || tensor.is_nested())
    refuse("takes dense tensors: call to_dense() first");
  if (tensor.is_conj() || tensor.is_neg()) {
    refuse("cannot take a lazily conjugated or negated view: call resolve_conj() and resolve_neg() first");
  }
  const std::optional<DType> dtype = kernels::dtype_of(tensor.scalar_type());
  if (!dtype)
    refuse(fmt::format("cannot take dtype {}: view it as uint8", c10::toString(tensor.scalar_type())));
  if (std::exchange(has_dtype_, true) && *dtype != call_.dtype) {
    refuse(fmt::format("needs one dtype, but was given {} and {}", name_of(call_.dtype), name_of(*dtype)));
  }
  call_.dtype = *dtype;

  void* data = use == Use::Write ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  if (data == nullptr && tensor.numel() > 0) refuse("was given a tensor that has no memory");
  const bool is_there = tensor.device() == place;
  if (is_there && tensor.is_contiguous()) return {data, tensor.numel() * size_of(*dtype)};
  if (use == Use::Write && at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
    refuse("cannot write to an expanded tensor, whose elements share memory: clone() it first");
  }
  if (!is_there || !place.is_cpu()) return copy_of(tensor, use);
  return {data, size_of(*dtype), tensor.sizes(), tensor.strides()};
}

Buffer Arguments::copy_of(const at::Tensor& tensor, Use use) {
  const at::Tensor values = tensor.variable_data();
  const at::Tensor& copy =
      copies_.emplace_back(at::empty(tensor.sizes(), values.options().device(place)).copy_(values));
  if (use == Use::Write) deliveries_.emplace_back(values, copy);
  return {copy.mutable_data_ptr(), copy.nbytes()};
}

std::function<void()> Arguments::take_deliveries() {
  if (deliveries_.empty()) return {};
  return [deliveries = std::exchange(deliveries_, {})] {
    const c10::InferenceMode also_to_inference_tensors;
    for (const auto& [tensor, copy] : deliveries) tensor.copy_(copy);
  };
}

BufferList Arguments::list(const std::vector<at::Tensor>& tensors, Use use) {
  if (std::ssize(tensors) != size_) {
    refuse(fmt::format("needs a list of {} tensors, one a rank, but was given {}", size_, tensors.size()));
  }
  BufferList buffers;
  for (const at::Tensor& tensor : tensors) buffers.push_back(one(tensor, use));
  return buffers;
}

BufferList Arguments::equal_parts(const at::Tensor& tensor, Use use) {
  const Buffer whole = one(tensor, use);
  const size_t part = tensor.numel() / size_ * size_of(call_.dtype);
  if (part * size_ != whole.size()) {
    refuse(fmt::format("cannot cut {} elements into {} equal parts: pass a list of tensors", tensor.numel(),
                       size_));
  }
  BufferList buffers;
  for (int rank = 0; rank < size_; ++rank) buffers.push_back(whole.slice(rank * part, part));
  return buffers;
}

int Arguments::rank(int rank, std::string_view role) const {
  if (rank < 0 || rank >= size_)
    refuse(fmt::format("needs a {} from 0 to {}, not {}", role, size_ - 1, rank));
  return rank;
}

kernels::Reduction Arguments::reduction(ReduceOp op) {
  if (op > ReduceOp::BitXor) refuse("was given an unknown reduction");
  if (!can_reduce(call_.dtype, op)) {
    refuse(fmt::format("cannot take the {} of {}", shm::Wording::op(op), name_of(call_.dtype)));
  }
  call_.op = op;
  return {call_.dtype, op, size_};
}

void Arguments::separate(std::span<Buffer> inputs, shm::Buffers outputs, int rank) {
  const Buffer& own_input = inputs[inputs.size() == 1 ? 0 : rank];
  const Buffer& own_output = outputs[outputs.size() == 1 ? 0 : rank];
  const bool is_in_place =
      own_input.is_contiguous() && own_output.is_contiguous() && own_input.data() == own_output.data();
  for (Buffer& input : inputs) {
    const auto clashes = [&](const Buffer& output) {
      return overlap(input, output) && !(is_in_place && &input == &own_input && &output == &own_output);
    };
    if (std::ranges::none_of(outputs, clashes)) continue;
    const std::array size = {static_cast<int64_t>(input.size())};
    const at::Tensor& bytes = copies_.emplace_back(at::empty(size, at::dtype(at::kByte).device(place)));
    auto* copy = static_cast<std::byte*>(bytes.mutable_data_ptr());
    if (place.is_cpu()) {
      input.read(copy);
    } else {
      bytes.copy_(
          at::for_blob(input.data(), size).options(bytes.options()).target_device(place).make_tensor());
    }
    input = {copy, input.size()};
  }
}

}  // namespace lockstep::comm
