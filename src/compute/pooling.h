#pragma once

#include <memory>

#include "compute/kernel.h"
#include "compute/window.h"
#include "kernels/dtype.h"

namespace lockstep::compute {

/// 2-D pooling of dense channels-last images. The axis is the batch.
struct Pooling {
  /// With its operands. `winners` has a byte for each output, in a form that only these kernels read.
  enum class Kind {
    Max,             // input, output, winners
    MaxGradient,     // output's gradient, winners, input's gradient
    Average,         // input, output
    AverageGradient  // output's gradient, input's gradient
  };

  Kind kind = Kind::Max;
  kernels::DType dtype = kernels::DType::Float32;
  int64_t batch = 1, channels = 1;
  Window rows, columns;
  bool count_include_pad = true;
};

/// Null for a pooling that is left to ATen, and then for its gradient too.
std::unique_ptr<Kernel> plan(const Pooling& pooling, int threads);

}  // namespace lockstep::compute
