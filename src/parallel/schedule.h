#pragma once

#include "lockstep/pipeline.h"

namespace lockstep::parallel {

/// The actions of each stage. Throws an InputError unless every stage has each action once, in an order in
/// which no stage waits for ever.
std::vector<std::vector<Action>> checked_schedule(const Schedule& schedule, int stages, int micro_batches);

}  // namespace lockstep::parallel
