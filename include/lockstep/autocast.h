#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <optional>
#include <vector>

namespace lockstep {

/// PyTorch's autocast, for this thread and while this object lives: matrix products and convolutions run in
/// `dtype`, and weights and gradients keep theirs. Cover the forward pass and the loss, but not backward.
class Autocast {
 public:
  /// With no dtype, autocast is off. With no device, it is for both the CPU and CUDA.
  explicit Autocast(std::optional<at::ScalarType> dtype = at::kBFloat16,
                    std::optional<at::DeviceType> device = {});
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  struct Setting {
    at::DeviceType device;
    bool is_enabled;
    at::ScalarType dtype;
  };

  std::vector<Setting> before_;
};

}  // namespace lockstep
