#pragma once

#include <memory>
#include <vector>

#include "compute/kernel.h"

namespace lockstep::compute {

struct DenseOperand {
  /// Of one unit, if it has the axis.
  int64_t elements;
  bool has_axis, written;
};

/// Runs a float32 kernel on bfloat16 operands, through copies in scratch.
std::unique_ptr<Kernel> widened(std::unique_ptr<Kernel> kernel, const std::vector<DenseOperand>& operands,
                                int threads);

}  // namespace lockstep::compute
