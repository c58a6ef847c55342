#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/group.h"

namespace lockstep {

/// Throws an InputError on every rank unless all pass the same `facts`. It shows the first that differs, as
/// in
/// "<what> differs between ranks: rank 0 has <fact>, rank 2 has <fact>". Collective.
void require_same(const Group& group, std::string_view what, const std::vector<std::string>& facts);

/// Runs `local`, which must not communicate. If it throws on any rank, every rank throws an Error with the
/// message of the lowest such rank. Collective.
void fail_together(const Group& group, const std::function<void()>& local);

}  // namespace lockstep
