#pragma once

#include <deque>
#include <unordered_set>

#include "parallel/exchange.h"
#include "parallel/holder.h"

namespace lockstep::parallel {

/// One rank's shard of a model, or of a stage.
///
/// Between passes each parameter is its piece, and its gradient is the piece of the sum over the shards'
/// ranks. So to an update it is a small model of its own, whose buckets are reduced over the replicas.
class Sharding final : public Holder {
 public:
  using Units = std::vector<std::vector<at::Tensor>>;

  /// A parameter belongs to the root as well, if it has more names than places in `units`. Each of `apart` is
  /// cut the same way in any model. Every parameter must then be passed to take(). Collective.
  Sharding(const Mesh& mesh, const Model& model, const Units& units,
           const std::unordered_set<const void*>& apart);

  /// Keeps this rank's piece of a parameter's whole values. The piece's place is filled in.
  void take(const at::Tensor& parameter, const at::Tensor& whole, Piece piece);

  void refresh() override;
  bool knows(const at::Tensor& parameter) const override;
  const Slot* slot_of(const at::Tensor& parameter) const override;
  void require_joinable() const override;

  /// Runs forward and backward passes, which need not be those of the other ranks. Collective.
  void pass(const std::function<void()>& body);
  bool in_pass() const { return in_pass_; }

  // Within a pass.
  void enter(size_t unit);
  void leave(size_t unit);
  /// The graph may be from an earlier pass.
  void backward(const at::Tensor& root, const at::Tensor& gradient);

  /// Drops what was noted of forward passes that backward never reached.
  void forget_calls() { calls_.clear(); }

 private:
  // A forward pass of a unit. Autograd numbers its nodes as it makes them, and runs them from the highest
  // down. So a call's backward pass starts at its highest node, and is over once a node below `first` starts.
  struct Call {
    size_t unit;
    uint64_t first, end = 0;
    // Autocast's copies of the weights, and the weights.
    std::vector<std::pair<at::Tensor, at::Tensor>> casts;
  };
  struct Home {
    Flat* flat;
    size_t member;
  };
  class Hook;

  std::vector<std::vector<Flat*>> lay_out(const Mesh& mesh, const Units& units,
                                          const std::unordered_set<const void*>& apart);
  void begin_pass();
  void end_pass();
  void close_all();
  void acquire(size_t unit, bool in_backward);
  void release(size_t unit);
  void reopen(Call call, uint64_t node);
  void finish_calls_above(uint64_t node);

  Group shards_;
  std::deque<Flat> flats_;
  std::unordered_map<const void*, Home> homes_;
  // The root is its unit 0.
  Exchange exchange_;
  bool in_pass_ = false;
  // Those that are in their forward pass, that await their backward pass, and that are in it.
  std::vector<Call> entered_, calls_, reopened_;
};

}  // namespace lockstep::parallel
