#pragma once

#include <cstddef>
#include <span>

#include "kernels/dtype.h"
#include "lockstep/reduce_op.h"

namespace lockstep::kernels {

struct Reduction {
  DType dtype = DType::Float32;
  ReduceOp op = ReduceOp::Sum;
  /// What ReduceOp::Avg divides the sum by.
  int divisor = 1;
};

/// Whether `op` has a meaning for `dtype`.
bool can_reduce(DType dtype, ReduceOp op);

/// Combines the sources element by element, in their order, and writes the result to every target. Half types
/// accumulate in float32. A target may be one of the sources.
void reduce(Reduction reduction, std::span<const std::byte* const> sources,
            std::span<std::byte* const> targets, size_t bytes);

/// Converts `count` values of a half type to float32, and back with rounding to the nearest even.
void widen(DType half, const std::byte* from, float* to, size_t count);
void narrow(DType half, const float* from, std::byte* to, size_t count);

}  // namespace lockstep::kernels
