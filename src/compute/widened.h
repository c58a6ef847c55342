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

/// The cycles that a float32 kernel may take, to be as fast on these bfloat16 operands as ATen's, given the
/// multiply-adds of whole vectors in the operation's definition. An estimate.
double cycles_to_beat_aten(const std::vector<DenseOperand>& operands, int64_t units, double multiply_adds);

/// Runs a float32 kernel on bfloat16 operands, through copies in scratch.
std::unique_ptr<Kernel> widened(std::unique_ptr<Kernel> kernel, const std::vector<DenseOperand>& operands,
                                int threads);

}  // namespace lockstep::compute
