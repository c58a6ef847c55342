#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace lockstep::kernels {

/// The weights that resize one axis: a triangle, widened when shrinking so that every pixel counts, as in
/// PIL.
struct Taps {
  /// For results `first` to `first + count` of a line of `from` pixels that becomes one of `to`.
  Taps(int64_t from, int64_t to, int64_t first, int count);

  /// The source pixels that are read.
  int begin, length;
  /// Each result takes `width` pixels from its start, which counts from `begin`.
  int width = 0;
  std::vector<int> starts;
  std::vector<float> weights;
};

/// Resizes interleaved pixels. `source` points at the first pixel that the taps read. Strides are in bytes.
void resample(const uint8_t* source, ptrdiff_t source_stride, int channels, const Taps& columns,
              const Taps& rows, uint8_t* out, ptrdiff_t out_stride);

}  // namespace lockstep::kernels
