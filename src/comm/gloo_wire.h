#pragma once

#include "comm/wire.h"
#include "lockstep/group.h"

namespace lockstep::comm {

/// Connects through the Gloo that LibTorch contains.
std::unique_ptr<Wire> connect_gloo(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                   const GroupOptions& options);

}  // namespace lockstep::comm
