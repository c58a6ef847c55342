#include "compute/convolution.h"

namespace lockstep::compute {

std::unique_ptr<Kernel> plan(const Convolution& /*convolution*/, int /*threads*/) { return nullptr; }

}  // namespace lockstep::compute
