#pragma once

#include <memory>

#include "compute/kernel.h"
#include "kernels/dtype.h"

namespace lockstep::compute {

/// In elements. Any may be 0, for an input that is broadcast.
struct MatrixStrides {
  int64_t batch = 0, row = 0, column = 1;
};

/// c[batch, m, n] = a[batch, m, k] x b[batch, k, n] + bias[n]
struct Matmul {
  /// Slices of K add up, and c is whole only after finish(). With a batch above 1 the axis is Batch.
  enum class Axis { Batch, M, K };

  /// Of all operands. Sums are in float32.
  kernels::DType dtype = kernels::DType::Float32;
  int64_t batch = 1, m = 0, n = 0, k = 0;
  /// One of c's row and column strides is 1.
  MatrixStrides a, b, c;
  bool has_bias = false;
  Axis axis = Axis::M;
  /// A hint that the operands were used a moment ago, as in a recurrent layer, and so need no prefetching.
  bool is_cached = false;
};

/// Operands: a, b, c, and the dense bias if there is one. Null where ATen's kernel is as fast.
std::unique_ptr<Kernel> plan(const Matmul& matmul, int threads);

}  // namespace lockstep::compute
