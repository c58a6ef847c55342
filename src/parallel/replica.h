#pragma once

#include <functional>
#include <memory>
#include <unordered_map>

#include "parallel/buckets.h"
#include "parallel/buffers.h"

namespace lockstep::parallel {

/// One rank's copy of a model: starts it equal to the others, follows changes to its set of parameters, gives
/// the trainable ones slots, and tells when backward has produced a gradient.
class Replica {
 public:
  /// Called during backward, just after the gradient of `parameter` has been accumulated.
  using Listener = std::function<void(const at::Tensor& parameter)>;

  /// Refuses models that differ, copies rank 0's parameters and buffers, and gives each other rank a random
  /// stream of its own. Collective.
  Replica(Group group, Model model, BucketOptions options, Listener listener);
  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;
  ~Replica();

  /// The replica that has hooked a parameter, or null.
  static const Replica* of(const at::Tensor& parameter);

  /// Takes in parameters that are new to the model, with rank 0's values, and unfrozen ones. Collective if
  /// there are any.
  void refresh() { refresh(true); }
  /// The same once forward has run, when it is too late for a new parameter: that is an error.
  void refresh_in_backward() { refresh(false); }
  /// Throws that error if a new parameter has a gradient. Never communicates.
  void refuse_strangers() const;
  /// Throws unless a rank may stop running the model while the others go on.
  void require_joinable() const;

  bool knows(const at::Tensor& parameter) const { return tracked_.contains(parameter.unsafeGetTensorImpl()); }
  /// Null if the parameter has never been trainable.
  const Slot* slot_of(const at::Tensor& parameter) const;

  /// Collective.
  void broadcast_buffers(int root = 0) { buffers_.broadcast(group_, model_.buffers(), root); }
  void drop_gradients() const;
  /// Undoes a step that was not finite, and throws a NonFiniteError that names `what`.
  [[noreturn]] void reject_step(const std::string& what) const;

  const Group& group() const { return group_; }
  const Model& model() const { return model_; }
  /// As of the last refresh.
  const NamedTensors& parameters() const { return listed_; }
  const Buckets& buckets() const { return buckets_; }

  /// Whether the gradients hold passes that the other ranks have not had yet.
  bool accumulating = false;

 private:
  class Tracked;

  void refresh(bool may_adopt);
  void adopt(const NamedTensors& parameters);
  void give_slots(const NamedTensors& parameters);

  Group group_;
  Model model_;
  Listener listener_;
  Buckets buckets_;
  Buffers buffers_;
  NamedTensors listed_;
  std::unordered_map<const void*, std::unique_ptr<Tracked>> tracked_;
};

/// Seeds a random stream that follows from the present one and from `rank`.
void branch_random_stream(int rank);

/// Throws an InputError on every rank unless the tensors have the same bits on all. Collective.
void require_same_parameters(const Group& group, const NamedTensors& parameters);

}  // namespace lockstep::parallel
