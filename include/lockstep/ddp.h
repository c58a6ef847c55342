#pragma once

#include <memory>
#include <optional>

#include "lockstep/model.h"

namespace lockstep {

struct DDPOptions {
  /// Smaller buckets start to travel sooner; larger ones need fewer calls.
  size_t bucket_bytes = size_t{25} << 20;
  /// Whether to reduce buckets while backward goes on. By default, only in a group of several hosts: within
  /// a host, reducing takes the very cores that backward runs on.
  std::optional<bool> overlap;
  /// Whether every rank takes rank 0's buffers after each backward pass.
  bool broadcast_buffers = true;
  /// Whether backward throws a NonFiniteError for an averaged gradient that is not finite.
  bool check_finite = true;
  /// Whether it is an error when only some ranks record a forward pass that no backward pass follows.
  bool check_skipped_backward = true;
};

/// While this object lives, every backward pass through the model leaves in each parameter's grad() the
/// average over the ranks. Call the model itself, and use any optimizer.
class DistributedDataParallel {
 public:
  /// Gives every rank the parameters and buffers of rank 0, and a random stream of its own. Collective.
  DistributedDataParallel(const Group& group, const Model& model, const DDPOptions& options = {});
  DistributedDataParallel(DistributedDataParallel&&) noexcept;
  DistributedDataParallel& operator=(DistributedDataParallel&&) noexcept;
  ~DistributedDataParallel();

  /// Until the result is destroyed, gradients only accumulate. The next backward pass averages their sums.
  [[nodiscard]] std::shared_ptr<void> no_sync();

  /// Takes in parameters that were added or replaced, with rank 0's values. Collective.
  void refresh();

 private:
  class Reducer;
  std::shared_ptr<Reducer> reducer_;
};

}  // namespace lockstep
