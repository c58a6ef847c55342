#pragma once

#include "replay/graph.h"

namespace lockstep::replay {

/// Turns each operation into loops and planned kernels where a rule can, and leaves it to ATen otherwise.
Graph lower(const Tape& tape);

}  // namespace lockstep::replay
