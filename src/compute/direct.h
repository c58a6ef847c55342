#pragma once

#include "compute/convolution.h"

namespace lockstep::compute {

/// Computes a float32 convolution as it is defined, but for the products with padding.
std::unique_ptr<Kernel> plan_direct(const Convolution& convolution, int threads);

/// An estimate of its time on one core.
double direct_cycles(const Convolution& convolution);

}  // namespace lockstep::compute
