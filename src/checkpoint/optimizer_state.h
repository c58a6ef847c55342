#pragma once

#include <torch/optim/optimizer.h>

#include <map>

#include "checkpoint/assembly.h"

namespace lockstep::checkpoint {

/// An optimizer's state for one parameter, under PyTorch's names: "step", "exp_avg" and so on.
using Fields = std::map<std::string, at::Tensor>;

/// PyTorch's name for the algorithm. Throws an InputError for an optimizer whose state is unknown.
std::string algorithm_of(const torch::optim::Optimizer& optimizer);

/// Views of what this rank holds of that state, named `prefix.FIELD`.
std::vector<Share> shares_of(torch::optim::Optimizer& optimizer, const at::Tensor& parameter,
                             const std::string& prefix);

/// The fields are shaped like this rank's parameter. With none, the optimizer forgets the parameter.
void set_state(torch::optim::Optimizer& optimizer, const at::Tensor& parameter, const Fields& fields);

}  // namespace lockstep::checkpoint
