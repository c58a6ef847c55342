#pragma once

#include "lockstep/model.h"

namespace lockstep::checkpoint {

/// Throws an InputError that says why, if `stored` does not fit the model. The result copies the values.
std::function<void()> plan_load(const Model& model, const NamedTensors& stored);

/// By name, less the "module." that PyTorch's DistributedDataParallel puts before all of them.
std::map<std::string, at::Tensor> without_prefix(const NamedTensors& tensors);

}  // namespace lockstep::checkpoint
