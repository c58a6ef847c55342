#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <string>

#include "shm/call.h"
#include "shm/segment.h"

namespace lockstep::shm {

/// Equal for processes that can hand each other a segment: one user, on one running kernel, in one network
/// namespace.
std::string host_identity();

/// Brings the ranks of one host onto one segment. The first of them creates it, and passes its descriptor
/// over an abstract Unix socket. Both ends check that the other belongs to the same user.
class Handoff {
 public:
  /// Listens under a random name, in case this rank turns out to be the first.
  Handoff();

  const std::string& name() const { return name_; }

  /// Returns once every rank in `members` has the segment and has taken its seat, which is its index there.
  std::shared_ptr<Segment> join(const std::string& first_name, std::span<const int> members, int seat,
                                const Wording& wording, std::chrono::milliseconds timeout);

 private:
  std::string name_;
  Descriptor listener_;
};

}  // namespace lockstep::shm
