#pragma once

#include <optional>

#include "parallel/division.h"

namespace lockstep::parallel {

/// Runs this stage's schedule on a batch, which leaves gradients that are sums over its samples. All stages
/// must pass the same batch. Returns the mean loss, and then on the last stage each micro-batch's outputs.
/// Collective.
std::vector<at::Tensor> train(const Division& division, const at::Tensor& inputs, const at::Tensor& targets,
                              const Loss& loss, std::optional<at::ScalarType> autocast);

/// The forward passes alone. Only the last stage gets a result, and not for an empty batch. Collective.
at::Tensor infer(const Division& division, const at::Tensor& inputs);

void require_one_number(const at::Tensor& loss);

/// Nothing for none.
at::Tensor joined(at::TensorList micro_batches);

}  // namespace lockstep::parallel
