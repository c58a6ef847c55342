#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "replay/recorder.h"
#include "replay/schedule.h"

namespace lockstep::replay {

/// The memory of the temporaries of one program at a time.
class Arena {
 public:
  std::byte* reserve(size_t bytes);
  void release() { memory_ = {}, bytes_ = 0; }

 private:
  c10::DataPtr memory_;
  size_t bytes_ = 0;
};

/// A compiled tape.
class Program {
 public:
  explicit Program(const Tape& tape);
  Program(const Program&) = delete;
  /// With LOCKSTEP_REPLAY_PROFILE set, prints the time that each node has taken.
  ~Program();

  /// Takes a port for each buffer of the tape, and gives memory to the storages of the outputs.
  void run(std::span<const Port> ports, Arena& arena);

 private:
  void run_kernels(const Stage& stage);
  void run_foreign(const Node& node);
  template <class Work>
  void timed(size_t node, const Work& work);

  Schedule schedule_;
  std::vector<std::byte*> addresses_;
  std::vector<c10::Storage> adopted_;
  std::vector<std::byte*> operands_;
  /// Empty unless it is asked for.
  std::vector<double> seconds_;
  int64_t runs_ = 0;
};

}  // namespace lockstep::replay
