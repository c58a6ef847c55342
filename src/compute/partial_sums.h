#pragma once

#include "compute/copy.h"
#include "compute/planning.h"
#include "compute/threads.h"

namespace lockstep::compute {

/// Sums that each part keeps for itself, `stride` apart.
struct PartialSums {
  float* first;
  int64_t floats, stride;
  int parts, threads;

  void clear() const {
    in_parts(threads, parts, [&](int part) { std::fill_n(first + part * stride, floats, 0.0F); });
  }

  /// Adds the others to the first, in order.
  void fold() const {
    in_parts(threads, parts, [&](int part) {
      const int64_t begin = boundary(floats, part, parts, kLine),
                    end = boundary(floats, part + 1, parts, kLine);
      for (int other = 1; other < parts; ++other)
        copy(View{first + begin}, View<const float>{first + other * stride + begin}, 1, end - begin, true);
    });
  }
};

}  // namespace lockstep::compute
