#pragma once

#include <ATen/core/Generator.h>

namespace lockstep::replay {

/// The drawing of a dropout mask.
struct Draw {
  at::Generator generator;
  double p = 0;
  int64_t count = 0;

  /// Draws `count` bools, which are what bernoulli_ would give, and advances the generator as it would.
  c10::Storage operator()() const;
  bool operator==(const Draw&) const = default;
};

}  // namespace lockstep::replay
