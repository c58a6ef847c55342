#pragma once

#include <span>

#include "optim/update.h"
#include "parallel/holder.h"

namespace lockstep::step {

/// Sums each bucket's gradients into the shard of the rank that owns it. Collective.
void reduce_to_shards(const parallel::Holder& holder);

/// The squared norm of the whole gradient, of which each rank's shards hold the sums. Collective.
double squares_of_shards(const parallel::Holder& holder);

/// Updates this rank's shard of each member whose slot has `users`, and gives every rank all new weights.
///
/// Ranks that can address each other's buckets read the gradients and write the weights in place, which is
/// safe between the collective that the caller has just made and the barrier that ends this. Others
/// reduce-scatter, update and all-gather. `reduced` says that reduce_to_shards has run.
void update_shards(const parallel::Holder& holder, optim::Optimizer& optimizer,
                   const std::vector<optim::Member>& members, std::span<const double> users, double scale,
                   bool reduced);

}  // namespace lockstep::step
