#include "compute/winograd_layout.h"

#include <utility>

#include "compute/microkernel.h"
#include "compute/planning.h"

namespace lockstep::compute {
namespace {

// Weights that are not resident are transformed again for each chunk, so its transformed source may be this
// large.
constexpr int64_t kMostSourceFloats = 1 << 20;

}  // namespace

WinogradLayout::WinogradLayout(const Convolution& convolution, const WinogradScheme& scheme, int threads)
    : channels(convolution) {
  const Window &rows = convolution.rows, &columns = convolution.columns;
  const auto cut = [&](int64_t height, int64_t width) {
    source.tiles_down = target.tiles_down = divide_up(height, scheme.tile_rows);
    source.tiles_across = target.tiles_across = divide_up(width, scheme.tile_columns);
    tiles_per_sample = source.tiles_down * source.tiles_across;
  };
  source = {nullptr, rows.in, columns.in, convolution.in_channels, 0, 0, rows.padding, columns.padding};
  target = {nullptr, rows.out, columns.out, convolution.out_channels};
  cut(rows.out, columns.out);
  if (convolution.product == Convolution::Product::InputGradient) {
    const int64_t of_outputs = tiles_per_sample;
    std::swap(source, target);
    cut(rows.in, columns.in);
    spreads = scheme.add_to_input && 11 * of_outputs < 10 * tiles_per_sample &&
              convolution.batch >= 4 * threads - 3;
    if (spreads) {
      cut(rows.out, columns.out);
    } else {
      source.top = rows.taps - 1 - std::exchange(target.top, 0);
      source.left = columns.taps - 1 - std::exchange(target.left, 0);
    }
  }

  const bool of_weights = convolution.product == Convolution::Product::WeightGradient;
  const int64_t points = scheme.points, tiles = convolution.batch * tiles_per_sample;
  const int64_t k = round_up(channels.k, kLine), n = round_up(channels.n, channels.width);
  const int64_t most = std::clamp(kMostSourceFloats / (points * k), kRowChunk, 4 * kRowChunk);
  resident = points * k * n <= (tiles > most * (of_weights ? threads : 1) ? 8 : 2) * kCachedFloats;
  k_block = resident ? channels.k : std::min(channels.k, even_block(k, of_weights ? kRowChunk : 128, kLine));
  n_block = resident && of_weights ? n : std::min(n, round_up(4 * kLine, channels.width));
  // A weight's gradient sums over the chunk, and so wants a longer one.
  const int64_t cached = std::clamp(2 * kCachedFloats / 3 / (points * (k + n_block)),
                                    kRowChunk / (of_weights ? 1 : 2), 2 * kRowChunk);
  chunk = even_block(tiles, resident ? cached : most, 6);

  const int64_t lanes = tiling().lanes, transforms = resident ? 1 : divide_up(tiles, chunk);
  const double for_a_tile = 0.58 * channels.k * divide_up(channels.n, lanes) + 3.0 * (k + n) / lanes;
  cycles = points * (tiles * for_a_tile + 4.0 * transforms * k * n / lanes);
}

}  // namespace lockstep::compute
