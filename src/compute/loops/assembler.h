#pragma once

#include "compute/loops/tiling.h"

namespace lockstep::compute {

/// Whether an operation is only an instruction or a few. The others are worth a pass over a tile of their
/// own.
bool is_simple(Op op);

/// Machine code for simple assignments, which keeps their values in registers and gives the interpreter's
/// bits. It lasts as long as the process. Null if there can be none, as on other processors than x86-64 with
/// AVX2.
Stretch::Code assemble(const std::vector<Assignment>& assignments, const std::vector<TileStep>& steps);

}  // namespace lockstep::compute
