#include "compute/attention.h"

namespace lockstep::compute {

std::unique_ptr<Kernel> plan(const Attention& /*attention*/, int /*threads*/) { return nullptr; }

}  // namespace lockstep::compute
