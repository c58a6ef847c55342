#pragma once

// Collectives that gradients flow through. Their backward passes are collectives too, so every rank must run
// them. Each rank's input gets the gradient of the sum of all ranks' losses.

#include "lockstep/group.h"

namespace lockstep::autograd {

/// The sum or average of all ranks' tensors, as a new tensor.
at::Tensor all_reduce(const Group& group, const at::Tensor& tensor, ReduceOp op = ReduceOp::Sum);

/// All ranks' tensors, joined along the first dimension, whose length may differ between them.
at::Tensor all_gather(const Group& group, const at::Tensor& tensor);

}  // namespace lockstep::autograd
