#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "kernels/dtype.h"
#include "kernels/update_rule.h"

namespace lockstep::kernels {

struct Update {
  Method method = Method::Sgd;
  UpdateRule<double> rule;
  /// The type of the gradients and weights: any real floating type of 16 bits or more.
  DType dtype = DType::Float32;
  /// Summed in this order.
  std::span<const std::byte* const> gradients;
  const std::byte* weights = nullptr;
  /// Each receives the new weights. One may be `weights`.
  std::span<std::byte* const> targets;
  /// float64 for float64 weights, and else float32.
  std::array<void*, kMaxMoments> moments = {};
};

/// Reduces, updates and publishes elements `begin` to `end` in one pass over memory.
void update(const Update& job, size_t begin, size_t end);

/// Accumulates in float64, in an order that depends on `count` alone.
double sum_of_squares(DType dtype, const std::byte* values, size_t count);

}  // namespace lockstep::kernels
