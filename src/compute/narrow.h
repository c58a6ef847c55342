#pragma once

#include "compute/microkernel.h"

namespace lockstep::compute {

/// Does a plain block whose columns fill half of a vector or less, if `a` lies so that the other lanes can be
/// put to work. Otherwise it does nothing, and gives false.
bool multiply_narrow(const Block& block);

}  // namespace lockstep::compute
