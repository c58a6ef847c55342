#pragma once

#include "compute/convolution.h"

namespace lockstep::compute {

/// Computes a float32 convolution by the fastest of Winograd's minimal filters. Null if none applies, or is
/// estimated to take under `cycles_to_beat`. A NaN or an infinity may spread through its tile.
std::unique_ptr<Kernel> plan_winograd(const Convolution& convolution, int threads, double cycles_to_beat);

}  // namespace lockstep::compute
