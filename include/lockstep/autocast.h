#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <optional>

namespace lockstep {

/// PyTorch's autocast, for this thread and while this object lives: matrix products and convolutions run in
/// `dtype`, and weights and gradients keep theirs. Cover the forward pass and the loss, but not backward.
class Autocast {
 public:
  /// With no dtype, autocast is off.
  explicit Autocast(std::optional<at::ScalarType> dtype = at::kBFloat16, at::DeviceType device = at::kCPU);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  at::DeviceType device_;
  bool was_enabled_;
  at::ScalarType dtype_before_;
};

}  // namespace lockstep
