#pragma once

#include <cstdint>

#include "compute/copy.h"

namespace lockstep::compute {

/// Up to `kRowChunk` rows of attention's products of queries and keys. Rows are padded to whole cache lines.
struct Scores {
  float* data;
  /// Null, or laid out as `data`.
  const float* mask;
  int64_t stride, rows, columns;
  /// Each row sees one more column than the last, while there are any.
  int64_t seen_by_first;
  float scale;
};

/// Turns scores into probabilities. A row that is wholly masked has zeros, and a `logsumexp` of 0.
void softmax_rows(const Scores& scores, View<float> logsumexp);

/// Turns scores into probabilities again, and the gradients of those, in `changes`, into the scores'. `dots`
/// has each row's output times its gradient.
void softmax_gradient_rows(const Scores& scores, float* changes, View<const float> logsumexp,
                           const float* dots);

void dot_rows(float* dots, const float* a, const float* b, int64_t stride, int64_t rows, int64_t columns);

}  // namespace lockstep::compute
