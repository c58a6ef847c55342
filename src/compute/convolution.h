#pragma once

#include <array>
#include <memory>

#include "compute/kernel.h"
#include "compute/window.h"
#include "kernels/dtype.h"

namespace lockstep::compute {

/// One of the three products of a 2-D convolution. Images are dense and channels-last. The axis is the batch.
struct Convolution {
  /// With its operands, the result last but for the bias.
  enum class Product {
    Output,         // input, weight, output, and the dense bias if there is one
    InputGradient,  // output's gradient, weight, input's gradient
    WeightGradient  // output's gradient, input, weight's gradient
  };

  Product product = Product::Output;
  /// Of all operands. Sums are in float32.
  kernels::DType dtype = kernels::DType::Float32;
  int64_t batch = 1, in_channels = 1, out_channels = 1, groups = 1;
  Window rows, columns;
  /// Of the weight or its gradient, as [out_channels, in_channels / groups, rows.taps, columns.taps]: dense,
  /// and either contiguous or channels-last.
  std::array<int64_t, 4> weight_strides = {};
  bool has_bias = false;
};

/// Null where ATen's kernel is as fast.
std::unique_ptr<Kernel> plan(const Convolution& convolution, int threads);

}  // namespace lockstep::compute
