#pragma once

#include "lockstep/model.h"

namespace lockstep::parallel {

/// Keeps a model's buffers, such as batch-norm statistics, equal on all ranks.
class Buffers {
 public:
  /// Gives every rank the values of `root`, in one call for each dtype and device. Collective.
  void broadcast(const Group& group, const NamedTensors& buffers, int root = 0);
  /// Puts back the last broadcast value of each buffer that is no longer finite.
  void heal() const;

 private:
  struct Pack {
    std::vector<at::Tensor> members;
    at::Tensor flat;

    template <class Condition>
    void unpack(Condition wanted) const;
  };

  std::vector<Pack> packs_;
};

}  // namespace lockstep::parallel
