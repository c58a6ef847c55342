#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>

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

/// Keeps the default generators, while a step is recorded, where host code would find them in an eager one.
class RandomStreams {
 public:
  RandomStreams();

  /// From now on also follows a GPU's generator.
  void watch(at::Device device);
  c10::Storage draw(const Draw& draw);

  /// False if host code has moved the GPU's generator since an operation was deferred.
  bool can_defer() const;
  /// Moves that generator as a deferred operation will.
  void defer(uint64_t advance);
  /// Runs the deferred operations with the generator where the first of them found it.
  void catch_up(const std::function<void()>& run);

  /// Whether anything else has moved a generator, or a draw was from another.
  bool was_disturbed();
  /// Takes them back to the start.
  void restore();

 private:
  struct Position {
    uint64_t seed = 0, offset = 0;

    bool operator==(const Position&) const = default;
  };

  Position gpu_position() const;
  void move_gpu_to(Position position);

  at::Tensor cpu_start_;
  uint64_t cpu_expected_;
  at::Generator gpu_;
  Position gpu_start_, gpu_expected_;
  std::optional<Position> first_deferred_;
  bool disturbed_ = false;
};

}  // namespace lockstep::replay
