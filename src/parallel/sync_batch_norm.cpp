// Each rank finds its mean, and its squared deviations from that, so that nothing cancels in float32. One
// differentiable all-reduce of float64 then combines them, and autograd derives the backward pass.

#include "lockstep/sync_batch_norm.h"

#include "lockstep/autograd.h"

namespace lockstep {

void SyncBatchNormImpl::_check_input_dim(const at::Tensor& input) {
  if (input.dim() >= 2 && input.size(1) == options.num_features()) return;
  throw InputError(c10::str("SyncBatchNorm needs ", options.num_features(),
                            " channels in dimension 1, but got ", input.sizes()));
}

void SyncBatchNormImpl::pretty_print(std::ostream& stream) const {
  stream << "lockstep::SyncBatchNorm(" << options.num_features() << ")";
}

at::Tensor SyncBatchNormImpl::forward(const at::Tensor& input) {
  if (!communicates()) return BatchNormImplBase::forward(input);
  _check_input_dim(input);
  const at::Tensor x = input.to(at::promote_types(input.scalar_type(), at::kFloat));
  std::vector<int64_t> others = {0};
  for (int64_t dim = 2; dim < x.dim(); ++dim) others.push_back(dim);

  const int64_t own_count = x.numel() / x.size(1);
  const at::Tensor own_mean = x.sum(others, /*keepdim=*/true) / std::max<int64_t>(own_count, 1);
  const at::Tensor centred = x - own_mean;
  const at::Tensor deviations = (centred * centred).sum(others).to(at::kDouble);
  const at::Tensor centre = own_mean.flatten().to(at::kDouble);
  const at::Tensor sums =
      autograd::all_reduce(group_, at::stack({at::full_like(centre, own_count), centre * own_count,
                                              deviations + centre * centre * own_count}));

  const auto count = sums[0][0].item<double>();
  if (count == 1)
    throw InputError("SyncBatchNorm needs more than one value a channel, over all ranks, to train");
  const at::Tensor mean = sums[1] / std::max(count, 1.0);
  const at::Tensor variance = (sums[2] / std::max(count, 1.0) - mean * mean).clamp_min(0);
  if (options.track_running_stats() && count > 0)
    track(mean.detach(), variance.detach() * (count / (count - 1)));

  at::Tensor scale = (variance + options.eps()).rsqrt();
  if (options.affine()) scale = scale * weight;
  at::Tensor shift = (centre - mean) * scale;
  if (options.affine()) shift = shift + bias;
  const auto by_channel = [&](const at::Tensor& row) { return row.to(x.dtype()).view_as(own_mean); };
  return at::addcmul(by_channel(shift), centred, by_channel(scale)).to(input.dtype());
}

void SyncBatchNormImpl::track(const at::Tensor& mean, const at::Tensor& unbiased_variance) {
  num_batches_tracked += 1;
  const double share = options.momentum() ? *options.momentum() : 1 / num_batches_tracked.item<double>();
  running_mean.lerp_(mean.to(running_mean.dtype()), share);
  running_var.lerp_(unbiased_variance.to(running_var.dtype()), share);
}

}  // namespace lockstep
