#include "parallel/buckets.h"

#include <ATen/ATen.h>
#include <c10/util/strides.h>

#include "kernels/torch_dtype.h"
#include "kernels/update.h"
#include "replay/storage.h"
#include "support/arithmetic.h"

namespace lockstep::parallel {
namespace {

bool same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.layout() == at::kStrided && replay::is_same(a.storage(), b.storage()) &&
         a.storage_offset() == b.storage_offset() && a.strides() == b.strides();
}

// Not a view to autograd, which would refuse the detach_() in zero_grad().
at::Tensor view_for(const Slot& slot, const at::Tensor& flat) {
  const at::Tensor& like = slot.parameter;
  return flat.as_strided(like.sizes(), dense_strides(like), flat.storage_offset() + slot.offset)
      .variable_data();
}

}  // namespace

void Slot::collect() const {
  const at::NoGradGuard no_grad;
  if (!has_gradient()) {
    gradient.zero_();
  } else if (const at::Tensor& fresh = parameter.grad(); !same_view(fresh, gradient)) {
    fresh.layout() == at::kStrided ? gradient.copy_(fresh) : gradient.zero_().add_(fresh);
    expose(true);
  }
}

void Slot::expose(bool used) const {
  if (parameter.defined()) parameter.mutable_grad() = used ? gradient : at::Tensor();
}

// The parameter keeps a storage to itself, and only the memory of that moves. So views from before go on
// seeing its values, and what saves or copies a storage takes no other parameter with it.
void Slot::hold_weight() const {
  if (!weight.defined()) return;
  const bool is_alike = parameter.strides() == weight.strides();
  if (is_alike && parameter.const_data_ptr() == weight.const_data_ptr()) return;
  // A storage that cannot be resized has lent or borrowed its memory.
  if (!is_alike || !parameter.storage().resizable() || parameter.storage().nbytes() != weight.nbytes())
    parameter.set_data(at::empty_like(weight).copy_(parameter.detach()));
  weight.copy_(parameter.detach());
  c10::StorageImpl& storage = *parameter.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap({weight.data_ptr(), new at::Tensor(weight),
                               [](void* held) { delete static_cast<at::Tensor*>(held); }, weight.device()});
  storage.set_resizable(false);
  storage.set_allocator(nullptr);
}

void Buckets::add(const NamedTensors& parameters) {
  std::vector<std::pair<Bucket*, int64_t>> filling;  // with the elements that each has so far
  for (const auto& item : NamedTensors(parameters.rbegin(), parameters.rend())) {
    const at::Tensor& parameter = item.second;
    auto open = std::ranges::find_if(filling, [&](const auto& candidate) {
      const at::Tensor& member = candidate.first->slots[0].parameter;
      return member.dtype() == parameter.dtype() && member.device() == parameter.device() &&
             candidate.second * member.itemsize() < options_.bytes;
    });
    if (open == filling.end()) {
      buckets_.push_back({.index = buckets_.size()});
      open = filling.emplace(open, &buckets_.back(), 0);
    }
    auto& [bucket, elements] = *open;
    bucket->slots.push_back(
        {.name = item.first, .parameter = parameter, .bucket = bucket, .offset = elements});
    elements += round_up(parameter.numel(), kLineBytes / parameter.element_size());
  }
  for (const auto& [bucket, elements] : filling) allocate(*bucket, elements);
}

const Bucket& Buckets::add(const at::Tensor& weights, std::vector<Slot> slots) {
  buckets_.push_back({.index = buckets_.size(), .slots = std::move(slots), .weights = weights});
  Bucket& bucket = buckets_.back();
  for (Slot& slot : bucket.slots) slot.bucket = &bucket;
  allocate(bucket, weights.numel());
  return bucket;
}

bool Buckets::has_gpu() const {
  return std::ranges::any_of(buckets_, [](const Bucket& bucket) { return !bucket.gradients.is_cpu(); });
}

void Buckets::allocate(Bucket& bucket, int64_t elements) {
  const at::Tensor& like = bucket.slots[0].parameter;
  const int64_t line = kLineBytes / like.element_size();
  const int64_t padded = round_up(std::max<int64_t>(elements, 1), line * group_.size());
  bucket.shard_size = padded / group_.size();
  bucket.shard_begin = bucket.shard_size * group_.rank();
  const auto make = [&](at::Tensor& flat, std::vector<at::Tensor>& peers) {
    if (!flat.defined()) flat = addressable_zeros(group_, padded, like.options());
    peers = group_.size() == 1 ? std::vector{flat} : group_.peer_views(flat);
  };
  make(bucket.gradients, bucket.peer_gradients);
  if (options_.hold_weights) make(bucket.weights, bucket.peer_weights);
  for (Slot& slot : bucket.slots) {
    slot.index = slots_.size();
    slot.gradient = view_for(slot, bucket.gradients);
    if (options_.hold_weights) slot.weight = view_for(slot, bucket.weights);
    slot.hold_weight();
    slots_.push_back(&slot);
  }
}

// A group of one has nobody to share with, and its process may yet fork ranks, which must get copies.
at::Tensor addressable_zeros(const Group& group, int64_t size, const at::TensorOptions& options) {
  return group.size() == 1 ? at::zeros({size}, options) : group.shared_zeros({size}, options);
}

at::DimVector dense_strides(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return at::DimVector(tensor.strides());
  return c10::contiguous_strides(tensor.sizes());
}

std::optional<kernels::DType> kernel_dtype(const at::Tensor& tensor) {
  const auto dtype = kernels::dtype_of(tensor.scalar_type());
  return dtype >= kernels::DType::Float16 && dtype <= kernels::DType::Float64 ? dtype : std::nullopt;
}

double sum_of_squares(at::TensorList dense) {
  double sum = 0;
  std::vector<at::Tensor> norms;
  for (const at::Tensor& tensor : dense) {
    if (const auto dtype = kernel_dtype(tensor); dtype && tensor.is_cpu()) {
      sum += kernels::sum_of_squares(*dtype, static_cast<const std::byte*>(tensor.const_data_ptr()),
                                     tensor.numel());
      continue;
    }
    const at::Tensor norm =
        at::linalg_vector_norm(tensor, 2, {}, false, at::promote_types(tensor.scalar_type(), at::kFloat));
    norms.push_back(norms.empty() ? norm : norm.to(norms[0].device()));
  }
  return norms.empty() ? sum : sum + at::stack(norms).cpu().to(at::kDouble).square().sum().item<double>();
}

}  // namespace lockstep::parallel
