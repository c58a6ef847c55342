#pragma once

#include <torch/optim/optimizer.h>

#include <map>

#include "lockstep/group.h"

namespace lockstep::checkpoint {

/// An optimizer's state for one parameter, under PyTorch's names: "step", "exp_avg" and so on.
using Fields = std::map<std::string, at::Tensor>;

/// A copy of what this rank holds of that state.
struct StateCopy {
  Fields fields;
  /// For sharded state, the parameter's layout. Each field but "step" is then a range of its memory.
  struct Layout {
    at::DimVector sizes, strides;
  };
  std::optional<Layout> sharded;

  /// The whole state on rank 0. Collective.
  Fields gather(const Group& group) const;
};

/// PyTorch's name for the algorithm. Throws an InputError for an optimizer whose state is unknown.
std::string algorithm_of(const torch::optim::Optimizer& optimizer);

/// Never communicates.
StateCopy copy_state(torch::optim::Optimizer& optimizer, const at::Tensor& parameter);

/// With no fields, the optimizer forgets the parameter.
void set_state(torch::optim::Optimizer& optimizer, const at::Tensor& parameter, const Fields& fields);

}  // namespace lockstep::checkpoint
