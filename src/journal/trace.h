#pragma once

#include <filesystem>

#include "lockstep/group.h"
#include "support/timeline.h"

namespace lockstep::journal {

/// Rank 0 writes all ranks' spans in Chrome's trace format, one rank at a time. Times count from `origin`,
/// which is one moment on every rank's clock. Collective.
void write_trace(const Group& group, const Timeline& timeline, Timeline::Clock::time_point origin,
                 const std::filesystem::path& path);

}  // namespace lockstep::journal
