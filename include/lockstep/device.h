#pragma once

#include <c10/core/Device.h>

#include <string_view>

#include "lockstep/group.h"

namespace lockstep {

/// This rank's device, which also becomes the current one. `choice` is "cpu"; "cuda" for the GPU of this
/// rank's place on its host, shared if there are too few; "cuda:1" for that one; or "auto" for a GPU if every
/// rank can use one. If any rank cannot have its choice, all get the same InputError. Collective.
at::Device pick_device(const Group& group, std::string_view choice = "auto");

}  // namespace lockstep
