#pragma once

#include <functional>
#include <memory>
#include <unordered_map>

#include "parallel/holder.h"

namespace lockstep::parallel {

/// One rank's copy of a model: starts it equal to the others, follows changes to its set of parameters, gives
/// the trainable ones slots, and tells when backward has produced a gradient.
class Replica final : public Holder {
 public:
  /// Called during backward, just after the gradient of `parameter` has been accumulated.
  using Listener = std::function<void(const at::Tensor& parameter)>;

  /// Refuses models that differ, copies rank 0's parameters and buffers, and gives each other rank a random
  /// stream of its own. Collective.
  Replica(const Group& group, Model model, BucketOptions options, Listener listener);
  ~Replica() override;

  /// The replica that has hooked a parameter, or null.
  static const Replica* of(const at::Tensor& parameter);

  /// Takes in parameters that are new to the model, with rank 0's values, and unfrozen ones. Collective if
  /// there are any.
  void refresh() override { refresh(true); }
  /// The same once forward has run, when it is too late for a new parameter: that is an error.
  void refresh_in_backward() { refresh(false); }
  /// Throws that error if a new parameter has a gradient. Never communicates.
  void refuse_strangers() const;

  /// As of the last refresh.
  const NamedTensors& parameters() const { return listed_; }
  bool knows(const at::Tensor& parameter) const override {
    return tracked_.contains(parameter.unsafeGetTensorImpl());
  }
  const Slot* slot_of(const at::Tensor& parameter) const override;

 private:
  class Tracked;

  void refresh(bool may_adopt);
  void adopt(const NamedTensors& parameters);
  void give_slots(const NamedTensors& parameters);

  Listener listener_;
  NamedTensors listed_;
  std::unordered_map<const void*, std::unique_ptr<Tracked>> tracked_;
};

/// Throws an InputError on every rank unless the tensors have the same bits on all. Collective.
void require_same_parameters(const Group& group, const NamedTensors& parameters);

}  // namespace lockstep::parallel
