#pragma once

#include <optional>
#include <string>

#include "lockstep/group.h"

namespace lockstep::parallel {

/// What the ranks tell each other before a backward pass's gradients travel: whether they still have batches,
/// and enough to see that one has skipped a pass.
class RollCall {
 public:
  explicit RollCall(Group group);

  /// Called early in every backward pass. A `local` one only accumulates.
  void observe_pass(bool local);
  /// The collective that asks all ranks, to be run now or in the background. A rank that has joined is not
  /// `active`.
  [[nodiscard]] std::function<void()> prepare(bool active);
  /// Forgets all passes so far.
  void restart();

  // Once that collective has ended:
  std::optional<int> first_active() const;
  /// Says which rank has skipped a pass, and how that shows.
  std::optional<std::string> skipper() const;

 private:
  struct Answer {
    int64_t active = 0;
    int64_t local_passes = 0;
    // Of the batch from a Loader. With none, 0 samples.
    int64_t samples = 0, step = 0;
    // In autograd's node numbers: the widest gap between two graphs since the last call, and the last graph.
    int64_t gap = 0, span = 0;
  };

  Group group_;
  Answer own_;
  uint64_t graph_end_ = 0;
  at::Tensor answers_;
};

}  // namespace lockstep::parallel
