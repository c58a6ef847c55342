#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "lockstep/group.h"

namespace lockstep::comm {

/// The c10d back end "lockstep": PyTorch's calls, passed on to `group`, whose timeout is `timeout`.
c10::intrusive_ptr<c10d::Backend> make_backend(Group group, std::chrono::milliseconds timeout);

/// The group behind a back end from make_backend.
Group group_of(c10d::Backend& backend);

}  // namespace lockstep::comm
