#pragma once

#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <vector>

#include "lockstep/data.h"
#include "lockstep/mesh.h"

namespace lockstep {

/// The samples of one epoch for all ranks together, in order. It may depend on nothing but the seed.
using SampleOrder = std::function<std::vector<int64_t>(uint64_t seed)>;

/// Draws `count` samples an epoch, with replacement, each with a chance in proportion to its weight.
SampleOrder weighted(const std::vector<double>& weights, int64_t count);

struct SamplerOptions {
  /// For each rank.
  int64_t batch_size = 1;
  bool shuffle = true;
  /// Whether to leave out a last step that has less than a full batch for every rank.
  bool drop_last = false;
  /// Rank 0's counts. By default, the seed of its default generator, which torch::manual_seed sets.
  std::optional<uint64_t> seed;
  /// Takes the place of `shuffle`.
  SampleOrder order;
};

/// How far all ranks together have come. It holds for any number of ranks and any batch size.
struct LoaderPosition {
  uint64_t seed = 0;
  int64_t epoch = 0;
  /// How many samples of that epoch's order are used up.
  int64_t consumed = 0;

  bool operator==(const LoaderPosition&) const = default;
};

/// Divides each epoch's samples among the ranks, with none repeated or lost.
///
/// Step k takes the k-th run of batch_size * ranks samples of the epoch's order, so its samples depend on the
/// global batch size, not on the number of ranks. Every rank has the same number of steps. In the last,
/// shares differ by at most one, and some may be empty.
class DistributedSampler {
 public:
  /// Refuses ranks that differ in `size` or options. Collective; nothing else here communicates.
  DistributedSampler(const Group& group, int64_t size, SamplerOptions options);

  /// Computes the order of an epoch.
  void set_epoch(int64_t epoch);
  /// The same, but step 0 starts after the samples that are used up.
  void seek(const LoaderPosition& position);
  int64_t epoch() const { return epoch_; }
  uint64_t seed() const { return *options_.seed; }
  int64_t steps() const { return steps_after(skipped_); }
  int64_t steps_after(int64_t consumed) const;
  /// Where the ranks are once they have taken this many steps.
  LoaderPosition position(int64_t steps) const;
  /// This rank's samples at a step of the epoch.
  at::IntArrayRef indices(int64_t step) const;
  /// The key of the first of those, for Dataset::batch(): a function of the seed, the epoch and its place.
  uint64_t key(int64_t step) const;
  /// The samples of all ranks at a step.
  int64_t global_count(int64_t step) const;

 private:
  int64_t global_batch() const { return options_.batch_size * ranks_; }
  int64_t place(int64_t step, int rank) const;

  int rank_, ranks_;
  int64_t size_;
  SamplerOptions options_;
  int64_t epoch_ = -1, skipped_ = 0;
  uint64_t first_key_ = 0;
  std::vector<int64_t> order_;
};

/// Which batch a loop over a Loader has in hand.
struct BatchMark {
  /// The size of the data set, which tells loaders apart.
  int64_t samples = 0;
  int64_t step = 0;
};

/// The batch that this thread last took from a Loader of several ranks, while that loop lasts.
std::optional<BatchMark> latest_batch();

/// This rank's batches. Each loop over it is a new epoch with a new order, except that a look at the first
/// batch alone uses up nothing. A cheap handle, whose copies are the same loader.
class Loader {
  struct State;
  struct Ahead;

 public:
  class Iterator {
   public:
    using value_type = data::Batch;
    using difference_type = int64_t;

    data::Batch& operator*() const;
    data::Batch* operator->() const { return &**this; }
    Iterator& operator++();
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t) const { return step_ == sampler_->steps(); }

   private:
    friend Loader;
    explicit Iterator(std::shared_ptr<State> state);

    std::shared_ptr<State> state_;
    std::shared_ptr<const DistributedSampler> sampler_;
    std::shared_ptr<Ahead> ahead_;
    int64_t step_ = 0;
    mutable std::optional<data::Batch> batch_;
    mutable std::shared_ptr<BatchMark> mark_;
  };

  /// Collective.
  Loader(const Group& group, data::Dataset dataset, SamplerOptions options);
  /// Divides the samples among the ranks of a stage, alike on every stage. Collective.
  Loader(const Mesh& mesh, data::Dataset dataset, SamplerOptions options);

  Iterator begin() const { return Iterator(state_); }
  std::default_sentinel_t end() const { return {}; }
  /// Steps in a whole epoch.
  int64_t size() const;
  /// The size of the data set.
  int64_t samples() const;

  /// The epoch of the next loop, from 0. Setting it is needed only to resume or to repeat.
  int64_t epoch() const;
  void set_epoch(int64_t epoch);

  /// Counts the batch in hand as consumed, and none that was prefetched. When a loop has run to its end, this
  /// is the start of the next epoch.
  LoaderPosition position() const;
  /// Makes the next loop go on from there, with no step if nothing is left. Every rank must do the same.
  void seek(const LoaderPosition& position);

  /// What makes an average over ranks the mean over samples, as a factor on the latest batch's mean loss. It
  /// is 1 except in an uneven last step. TrainStep needs none.
  double loss_weight() const;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace lockstep
