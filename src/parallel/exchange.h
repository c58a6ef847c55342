#pragma once

#include <optional>
#include <unordered_map>

#include "parallel/flat.h"

namespace lockstep::parallel {

/// The traffic between the ranks that hold the shards of one model, for ranks that may differ in what they
/// run.
///
/// A rank that needs a unit gathered or a flat reduced names that in a vote. All ranks then do the one thing,
/// among those named, that comes first in a usual step, and those that needed another vote again. A rank that
/// needs nothing more goes on voting until no rank does.
class Exchange {
 public:
  /// Each unit is a list of flats. Collective.
  Exchange(const Group& group, std::vector<std::vector<Flat*>> units);

  const std::vector<Flat*>& flats_of(size_t unit) const { return units_.at(unit); }

  /// The whole weights of each flat of the unit, or nothing for one that is read in place.
  std::vector<at::Tensor> gather(size_t unit, bool in_backward);
  /// Takes the parameters' gradients, and adds all ranks' to the flat's shards.
  void reduce(Flat& flat);
  /// Returns once every rank has called it, and all that they asked for is done.
  void settle();
  /// Forgets what it has fetched ahead.
  void reset();

 private:
  // Either a unit or a flat.
  struct Job {
    size_t unit = 0;
    Flat* reduced = nullptr;
    // For a gather, the one that followed it last time, or -1.
    int64_t next = -1;
  };
  struct Gathering {
    size_t unit;
    std::vector<at::Tensor> wholes;
    Work work;
  };

  void await_turn(int64_t job);
  std::vector<at::Tensor> run_gather(int64_t job);
  Gathering start_gather(size_t unit) const;
  void start_reduce(Flat& flat, const at::Tensor& gradients);
  Work start(const Group& group, const std::function<void()>& collectives) const;
  at::Tensor staging_for(const Flat& flat);

  Group group_;
  at::Device device_;
  // Between hosts and on GPUs, gathers and reductions run in the background. Each has a group of its own,
  // except on GPUs, where launches that ranks made in different orders would wait for each other.
  bool overlap_;
  Group gathers_, reductions_;
  std::vector<std::vector<Flat*>> units_;
  std::vector<Job> jobs_;
  std::vector<int64_t> backward_gathers_;
  std::unordered_map<const Flat*, int64_t> reductions_of_;
  std::vector<at::Tensor> stagings_;
  int64_t last_gather_ = -1;
  std::optional<Gathering> ahead_;
  Work reducing_;
};

}  // namespace lockstep::parallel
