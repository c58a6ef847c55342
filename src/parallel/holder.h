#pragma once

#include "parallel/buckets.h"
#include "parallel/buffers.h"

namespace lockstep::parallel {

/// What a rank holds of a model, be it a copy or a shard, with slots for the trainable parameters.
class Holder {
 public:
  Holder(const Holder&) = delete;
  Holder& operator=(const Holder&) = delete;
  virtual ~Holder() = default;

  /// Follows changes to the parameters, such as unfreezing. Collective if there are any.
  virtual void refresh() = 0;
  virtual bool knows(const at::Tensor& parameter) const = 0;
  /// Null if the parameter has never been trainable.
  virtual const Slot* slot_of(const at::Tensor& parameter) const = 0;
  /// Throws unless a rank may stop running the model while the others go on.
  virtual void require_joinable() const;

  /// Collective.
  void broadcast_buffers(int root = 0) { buffers_.broadcast(group_, model_.buffers(), root); }
  void drop_gradients() const;
  /// Undoes a step that was not finite, and throws a NonFiniteError that names `what`.
  [[noreturn]] void reject_step(const std::string& what) const;

  /// The ranks that take different samples.
  const Group& group() const { return group_; }
  const Model& model() const { return model_; }
  const Buckets& buckets() const { return buckets_; }

  /// Whether the gradients hold passes that the other ranks have not had yet.
  bool accumulating = false;

 protected:
  Holder(Group group, Model model, Buckets buckets)
      : group_(std::move(group)), model_(std::move(model)), buckets_(std::move(buckets)) {}

  Group group_;
  Model model_;
  Buckets buckets_;

 private:
  Buffers buffers_;
};

/// Each tensor's name, dtype and whole shape.
std::vector<std::string> describe(const NamedTensors& tensors);
/// The same, and whether each is frozen or tied to one before it.
std::vector<std::string> describe_parameters(const NamedTensors& parameters);

/// Two tensors over one block of memory would come apart when their values move.
void refuse_aliases(const NamedTensors& parameters);

/// The error for a parameter that has been converted since it was wrapped.
InputError converted(const std::string& name);

/// Seeds a random stream that follows from the present one and from `rank`.
void branch_random_stream(int rank);

/// Rank 0 keeps its stream, so what it builds later is the same at any number of ranks. So does a rank that
/// has its own already, as after a resume. Collective.
void separate_random_streams(const Group& group);

}  // namespace lockstep::parallel
