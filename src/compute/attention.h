#pragma once

#include <memory>

#include "compute/kernel.h"
#include "kernels/dtype.h"

namespace lockstep::compute {

/// In elements. Only a mask's may be 0. The last dimension is dense, except in `logsumexp`, which has none.
struct HeadStrides {
  int64_t batch = 0, head = 0, position = 0;
};

/// softmax(query x key^T * scale + mask) x value, or its gradients, with the meaning of ATen's
/// _scaled_dot_product_flash_attention_for_cpu. The axis is the batch.
struct Attention {
  bool backward = false;
  /// Of all operands but `logsumexp`, which is float32.
  kernels::DType dtype = kernels::DType::Float32;
  int64_t batch = 1, heads = 1, queries = 0, keys = 0, width = 0;
  float scale = 1;
  bool causal = false, has_mask = false;
  HeadStrides query, key, value, output, logsumexp, mask;
  HeadStrides output_gradient, query_gradient, key_gradient, value_gradient;
  /// How many heads of queries in a row share one of keys and values. It divides `heads`.
  int64_t sharing = 1;
};

/// Operands: query, key, value, output, logsumexp; for backward also the gradients of output, query, key and
/// value; and the mask if there is one. Null where ATen's kernel is as fast.
std::unique_ptr<Kernel> plan(const Attention& attention, int threads);

}  // namespace lockstep::compute
