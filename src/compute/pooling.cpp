#include "compute/pooling.h"

namespace lockstep::compute {

std::unique_ptr<Kernel> plan(const Pooling& /*pooling*/, int /*threads*/) { return nullptr; }

}  // namespace lockstep::compute
