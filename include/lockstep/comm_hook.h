#pragma once

#include <functional>

#include "lockstep/group.h"

namespace lockstep {

/// Replaces a flat bucket of this rank's gradients with the average over `group`, or with an estimate that
/// has the same bits on every rank. All ranks call it for the same buckets in the same order, perhaps on
/// another thread.
using CommHook = std::function<void(const Group& group, const at::Tensor& gradients)>;

/// Sums in full precision within each host, and as bfloat16 between hosts, which halves float32's traffic. On
/// one host it changes nothing. The hook serves `group` alone. Collective.
CommHook bf16_between_hosts(const Group& group);

}  // namespace lockstep
