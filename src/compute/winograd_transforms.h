#pragma once

#include <cstdint>

namespace lockstep::compute {

/// Channels-last images, cut into tiles that are numbered through all samples. Tiles may overlap and
/// overhang.
struct TiledImages {
  float* data;
  int64_t rows, columns, pixel_stride;
  int64_t tiles_down, tiles_across;
  /// How far before the image the first tile starts.
  int64_t top = 0, left = 0;
};

/// For each point, a matrix with dense rows.
struct Planes {
  float* data;
  int64_t plane_stride, row_stride;
};

/// One of Winograd's minimal filters, which makes a tile of outputs with one multiplication for each point:
///
///   output            = A' [(G weight) * (B' input)]
///   input's gradient  = B  [(G weight) * (A output's gradient)]
///   weight's gradient = G' [(B' input) * (A output's gradient)]
///
/// The transforms of images take tiles `first` to `first + count`, which are the rows of the planes.
struct WinogradScheme {
  int64_t row_taps, column_taps, tile_rows, tile_columns, points;
  /// Whether it needs images of 2 by 2 pixels with a padding of 1.
  bool only_two_pixels;

  using FromImages = void (*)(Planes to, const TiledImages& from, int64_t first, int64_t count,
                              int64_t channels);
  FromImages from_input, from_gradient;
  /// `bias` may be null.
  using ToImages = void (*)(const TiledImages& to, Planes from, int64_t first, int64_t count,
                            int64_t channels, const float* bias);
  /// The second may be null. It takes a sample's tiles in order, and adds where they overlap.
  ToImages to_output, add_to_input;
  /// `floats` is a multiple of the lanes. On one side, the planes are taps.
  using OfWeights = void (*)(Planes to, Planes from, int64_t floats);
  OfWeights from_weights, to_weights;
};

inline constexpr int kWinogradSchemes = 6;
WinogradScheme winograd_scheme(int index);

}  // namespace lockstep::compute
