#pragma once

#include <torch/nn/modules/batchnorm.h>

#include "lockstep/group.h"

namespace lockstep {

/// Batch norm, of any number of dimensions, over the samples of all ranks. It has the parameters and buffers
/// of LibTorch's BatchNorm1d, 2d and 3d. In training mode its forward and backward passes are collective, and
/// a rank may pass an empty batch. In evaluation mode it never communicates.
class SyncBatchNormImpl : public torch::nn::BatchNormImplBase<1, SyncBatchNormImpl> {
 public:
  SyncBatchNormImpl(Group group, const torch::nn::BatchNormOptions& options)
      : BatchNormImplBase(options), group_(std::move(group)) {}

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): no module's forward() is virtual
  at::Tensor forward(const at::Tensor& input);
  /// Whether forward() would communicate now.
  bool communicates() const { return is_training() && group_.size() > 1; }
  void pretty_print(std::ostream& stream) const override;

 protected:
  void _check_input_dim(const at::Tensor& input) override;

 private:
  void track(const at::Tensor& mean, const at::Tensor& unbiased_variance);

  Group group_;
};

TORCH_MODULE(SyncBatchNorm);

}  // namespace lockstep
