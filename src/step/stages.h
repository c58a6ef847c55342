#pragma once

// What the stages of a pipeline tell each other around an update. Each call is collective over the stages.

#include "parallel/division.h"

namespace lockstep::step {

/// Adds the gradients of each tied parameter to those of its first stage, and drops them on the others.
void sum_tied_gradients(const parallel::Division& division, const parallel::Holder& holder);

/// Gives the other stages that stage's weights.
void share_tied_weights(const parallel::Division& division, const parallel::Holder& holder);

/// The first stage's text that is not empty, if there is one.
std::string first_of_stages(const parallel::Division& division, const std::string& own);

}  // namespace lockstep::step
