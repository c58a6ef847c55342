#pragma once

#include <ATen/Context.h>

#include <vector>

#include "replay/pause.h"

namespace lockstep::parallel {

/// A copy of all that a forward pass changes: buffers, and the device's random stream.
class SideEffects {
 public:
  SideEffects(const std::vector<at::Tensor>& buffers, at::Device device)
      : generator_(at::globalContext().defaultGenerator(device)) {
    const replay::Pause pause;
    random_ = generator_.get_state();
    // Aliases with versions of their own, since a graph that awaits its backward pass may hold the buffers.
    for (const at::Tensor& buffer : buffers)
      copies_.emplace_back(buffer.variable_data(), buffer.detach().clone());
  }

  void restore() const {
    const replay::Pause pause;
    at::Generator(generator_).set_state(random_);
    for (const auto& [buffer, copy] : copies_) buffer.copy_(copy);
  }

 private:
  at::Generator generator_;
  at::Tensor random_;
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
};

}  // namespace lockstep::parallel
