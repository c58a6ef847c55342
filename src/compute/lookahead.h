#pragma once

#include <cstddef>

#include "compute/prefetch.h"

namespace lockstep::compute {

/// A chain of kernels alternates between loops that wait for memory and products that leave it idle. While
/// one of these lives, the products on its thread fetch what the chain's next slice will touch. Results do
/// not change.
class Lookahead {
 public:
  /// It does nothing for several threads, as it cannot know whose cache will need a line.
  Lookahead(int64_t slices, int threads);
  ~Lookahead();
  Lookahead(const Lookahead&) = delete;
  Lookahead& operator=(const Lookahead&) = delete;

  /// Call before each slice, and then add() the memory of the slice after it. Repeats are ignored.
  void start_slice();
  void add(const std::byte* start, int64_t bytes);

  /// Null, or what this thread should fetch during a product of so many multiplications.
  static Prefetch* during(int64_t multiplications);

 private:
  Lookahead* outer_;
  int64_t slices_;
  Prefetch prefetch_;
  int64_t bytes_ = 0;
  // The multiplications in one slice set the pace for the next.
  int64_t in_this_slice_ = 0, in_last_slice_ = 0;
};

}  // namespace lockstep::compute
