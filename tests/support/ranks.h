#pragma once

#include <gmock/gmock.h>

#include <functional>
#include <ostream>
#include <string>

#include "lockstep/group.h"

namespace lockstep::testing {

/// How a test's ranks reach each other. Mixed puts ranks 0, 2, 3, 5, 6... on one host and the rest on
/// another.
enum class Path { SharedMemory, Gloo, Mixed };

inline std::string path_name(Path path) {
  return path == Path::SharedMemory ? "SharedMemory" : path == Path::Gloo ? "Gloo" : "Mixed";
}
inline std::ostream& operator<<(std::ostream& out, Path path) { return out << path_name(path); }

struct RankOptions {
  Path path = Path::SharedMemory;
  GroupOptions group = {.timeout = std::chrono::seconds(60)};
  /// A rank that must be ended or stopped by a signal, instead of returning.
  int victim = -1;
};

/// Runs `body` in `size` forked processes, each with one compute thread. A failed expectation or an exception
/// in any of them fails the test.
void run_ranks(int size, const std::function<void(const Group&)>& body, const RankOptions& options = {});

/// The message of the exception that `call` throws. Throwing none fails the test.
std::string error_of(const std::function<void()>& call);

}  // namespace lockstep::testing
