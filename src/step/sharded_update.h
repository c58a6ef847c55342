#pragma once

#include <span>

#include "optim/update.h"
#include "step/passes.h"

namespace lockstep::step {

using BucketTask = std::function<void(const parallel::Bucket&)>;

/// Runs `task` on each bucket in turn. On a GPU that is on another stream, as soon as backward has filled the
/// bucket, and the current stream then waits for it.
void for_each_when_filled(const parallel::Holder& holder, const Passes& passes, const BucketTask& task);

/// Sums a bucket's gradients into the shard of the rank that owns it. Collective.
void reduce_to_shard(const Group& group, const parallel::Bucket& bucket);

/// The squared norm of the whole gradient, of which each rank's shards hold the sums. It is not finite either
/// if one of `losses` is not. Collective.
double squares_of_shards(const parallel::Holder& holder, const std::vector<at::Tensor>& losses);

/// Updates this rank's shard of each member whose slot has `users`, and gives every rank all new weights.
///
/// Ranks that can address each other's buckets read the gradients and write the weights in place, which is
/// safe between the collective that the caller has just made and the barrier that ends this. Others
/// reduce-scatter, update and all-gather. `reduced` says that reduce_to_shard has run.
void update_shards(const parallel::Holder& holder, optim::Optimizer& optimizer,
                   const std::vector<optim::Member>& members, std::span<const double> users, double scale,
                   bool reduced);

}  // namespace lockstep::step
