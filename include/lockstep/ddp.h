#pragma once

#include <memory>
#include <optional>

#include "lockstep/comm_hook.h"
#include "lockstep/model.h"

namespace lockstep {

struct DDPOptions {
  /// Smaller buckets start to travel sooner; larger ones need fewer calls.
  size_t bucket_bytes = size_t{25} << 20;
  /// Whether to reduce buckets while backward goes on. By default, only on GPUs or several hosts: within
  /// a host, reducing takes the very cores that backward runs on.
  std::optional<bool> overlap;
  /// Whether every rank takes rank 0's buffers after each backward pass.
  bool broadcast_buffers = true;
  /// Whether backward throws a NonFiniteError for an averaged gradient that is not finite.
  bool check_finite = true;
  /// Whether it is an error when a rank is seen to have skipped a batch that the others trained on.
  bool check_skipped_backward = true;
  /// Takes the place of each bucket's all-reduce.
  CommHook comm_hook;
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

  /// For ranks with different numbers of batches: every rank calls this after its last one, and it returns
  /// when all have. Until then this rank adds zeros to the others' backward passes, and after each calls
  /// `update`, which must do what they do with the gradients. So weights and optimizer state stay equal.
  void join(const std::function<void()>& update);

  /// Takes in parameters that were added or replaced, with rank 0's values. Collective.
  void refresh();

 private:
  class Reducer;
  std::shared_ptr<Reducer> reducer_;
};

}  // namespace lockstep
