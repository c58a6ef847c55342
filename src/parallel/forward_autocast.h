#pragma once

#include <ATen/autocast_mode.h>

#include "lockstep/autocast.h"

namespace lockstep::parallel {

/// Autocast for a step's forward pass: to `dtype`, or with none, as the caller has set it. The caller's may
/// span many updates, so no cast of a weight is kept.
class ForwardAutocast {
 public:
  explicit ForwardAutocast(std::optional<at::ScalarType> dtype) {
    at::autocast::clear_cache();
    if (dtype) own_.emplace(dtype);
  }
  ForwardAutocast(const ForwardAutocast&) = delete;
  ~ForwardAutocast() { at::autocast::clear_cache(); }

 private:
  std::optional<Autocast> own_;
};

}  // namespace lockstep::parallel
