#pragma once

#include <functional>

namespace lockstep::parallel {

/// Notices backward passes that no hook of ours would: those through parameters that are new to a model.
class StrangerWatch {
 public:
  /// While this lives, `check` ends every backward pass that accumulates the gradient of a tensor that
  /// belongs to no Replica. What it throws, backward throws.
  explicit StrangerWatch(std::function<void()> check);
  StrangerWatch(const StrangerWatch&) = delete;
  StrangerWatch& operator=(const StrangerWatch&) = delete;
  ~StrangerWatch();

 private:
  std::function<void()> check_;
};

}  // namespace lockstep::parallel
