// A chunk of tiles is transformed into one matrix for each point, and each is multiplied by that point's
// weights.
//
// Transformed weights are up to four times as large. Small ones, or the sums of their gradient, stay in
// scratch from prepare() to finish(). Large ones are transformed a patch at a time, for each chunk.

#include "compute/winograd.h"

#include <numeric>
#include <optional>

#include "compute/copy.h"
#include "compute/microkernel.h"
#include "compute/partial_sums.h"
#include "compute/winograd_layout.h"

namespace lockstep::compute {
namespace {

using Product = Convolution::Product;

/// The order in which the transforms take the taps.
std::vector<int64_t> taps_of(const Convolution& convolution, const WinogradLayout& layout) {
  std::vector<int64_t> taps(convolution.rows.taps * convolution.columns.taps);
  std::iota(taps.begin(), taps.end(), 0);
  if (convolution.product == Product::InputGradient && !layout.spreads) std::ranges::reverse(taps);
  return taps;
}

class Winograd : public Kernel {
 public:
  size_t scratch_bytes() const override { return (shared_floats_ + parts_ * part_floats_) * sizeof(float); }

  int64_t grain() const override {
    const int64_t tiles = layout_.chunk * (layout_.resident ? parts_ : 1);
    return std::min(
        batch_, std::max<int64_t>(divide_up(tiles, layout_.tiles_per_sample), layout_.spreads ? parts_ : 1));
  }

 protected:
  /// One thread's scratch.
  struct Room {
    Planes source, target;
    float *taps, *weights;
  };

  Winograd(const Convolution& convolution, const WinogradScheme& scheme, int threads)
      : scheme_(scheme),
        layout_(convolution, scheme, threads),
        channels_(layout_.channels),
        filters_(convolution, taps_of(convolution, layout_), layout_.k_block),
        batch_(convolution.batch),
        threads_(threads),
        parts_(parts_for(multiplications(batch_), threads)) {
    const bool shares = layout_.resident && convolution.product != Product::WeightGradient;
    const int64_t weights =
        divide_up(layout_.resident ? channels_.n : layout_.n_block, channels_.width) * panel_stride();
    shared_floats_ = shares ? weights : 0;
    weight_floats_ = shares ? 0 : weights;
    part_floats_ = weight_floats_ + filters_.floats(channels_.width) + floats_of(channels_.k) +
                   floats_of(layout_.n_block);
  }

  int64_t multiplications(int64_t samples) const {
    return samples * layout_.tiles_per_sample * scheme_.points * channels_.k * channels_.n;
  }

  /// Transformed weights are laid out as [panel][point][k_block][width].
  int64_t plane_stride() const { return spread(filters_.tap_stride()); }
  int64_t panel_stride() const { return scheme_.points * plane_stride(); }

  Room room_of(std::byte* scratch, int part) const {
    float* const weights = as(scratch) + shared_floats_ + part * part_floats_;
    float* const source = weights + weight_floats_;
    float* const target = source + floats_of(channels_.k);
    return {planes_at(source, channels_.k), planes_at(target, layout_.n_block),
            target + floats_of(layout_.n_block), shared_floats_ ? as(scratch) : weights};
  }

  static TiledImages bound(TiledImages images, std::byte* data, int64_t channel) {
    images.data = as(data) + channel;
    return images;
  }

  /// Calls body(first, count) for even chunks of a part's share of the tiles.
  template <class Body>
  void for_each_chunk(int64_t samples, int part, int parts, const Body& body) const {
    const int64_t tiles = samples * layout_.tiles_per_sample;
    const int64_t unit = layout_.spreads ? layout_.tiles_per_sample : 1;
    const int64_t begin = boundary(tiles, part, parts, unit), end = boundary(tiles, part + 1, parts, unit);
    if (begin == end) return;
    const int64_t chunk = even_block(end - begin, layout_.chunk, 6);
    for (int64_t first = begin; first < end; first += chunk) body(first, std::min(chunk, end - first));
  }

  /// Adds the part of the images in which some tiles are the first to start.
  void foresee(Prefetch& prefetch, const TiledImages& images, int64_t first, int64_t count) const {
    const auto pixel_of = [&](int64_t tile) {
      const int64_t band = tile / images.tiles_across;
      const int64_t row =
          std::clamp<int64_t>(band % images.tiles_down * scheme_.tile_rows - images.top, 0, images.rows);
      const int64_t column = scheme_.tile_rows > 1 ? 0 : tile % images.tiles_across * scheme_.tile_columns;
      return (band / images.tiles_down * images.rows + row) * images.columns + column;
    };
    // A row of tiles counts whole, as soon as it is entered.
    const int64_t ahead = scheme_.tile_rows > 1 ? images.tiles_across - 1 : 0;
    const int64_t begin = pixel_of(first + ahead), end = pixel_of(first + count + ahead);
    prefetch.add(View{images.data + begin * images.pixel_stride}, 1, (end - begin) * images.pixel_stride);
  }

  int64_t work_of(int64_t tiles, int64_t k, int64_t n) const {
    return scheme_.points * tiles * k * n / tiling().lanes;
  }

  /// Calls body(panel of `patch`, its transformed weights).
  template <class Body>
  void for_each_panel(const Patch& patch, float* weights, const Body& body) const {
    for (int64_t j = 0; j < patch.n; j += channels_.width, weights += panel_stride())
      body(Patch{0, patch.first_k, patch.k, patch.first_n + j, std::min(channels_.width, patch.n - j)},
           Planes{weights, plane_stride()});
  }

  /// Divides the panels of resident weights among the threads, and calls body(room, panels).
  template <class Body>
  void in_panels(std::byte* scratch, const Body& body) const {
    in_parts(threads_, parts_, [&](int part) {
      const int64_t begin = boundary(channels_.n, part, parts_, channels_.width);
      Room room = room_of(scratch, part);
      room.weights = as(scratch) + begin / channels_.width * panel_stride();
      body(room,
           Patch{0, 0, channels_.k, begin, boundary(channels_.n, part + 1, parts_, channels_.width) - begin});
    });
  }

  /// Calls body(patch) for each block of `k` from `begin` to `end`, in a block of columns.
  template <class Body>
  void for_each_patch(int64_t begin, int64_t end, int64_t first_n, const Body& body) const {
    for (int64_t k = begin; k < end; k += layout_.k_block)
      body(Patch{0, k, std::min(layout_.k_block, end - k), first_n, columns_at(first_n)});
  }

  int64_t columns_at(int64_t first_n) const { return std::min(layout_.n_block, channels_.n - first_n); }
  int64_t n_blocks() const { return divide_up(channels_.n, layout_.n_block); }

  WinogradScheme scheme_;
  WinogradLayout layout_;
  Channels channels_;
  Filters filters_;
  int64_t batch_;
  int threads_, parts_;
  int64_t shared_floats_, weight_floats_, part_floats_;

 private:
  Planes planes_at(float* data, int64_t channels) const {
    const int64_t padded = round_up(channels, kLine);
    const int64_t row = padded > 4 * kLine ? spread(padded) : padded;
    return {data, spread(layout_.chunk * row), row};
  }
  int64_t floats_of(int64_t channels) const {
    return scheme_.points * planes_at(nullptr, channels).plane_stride;
  }
};

/// The output, or the input's gradient.
class WinogradImages final : public Winograd {
 public:
  WinogradImages(const Convolution& convolution, const WinogradScheme& scheme, int threads)
      : Winograd(convolution, scheme, threads),
        has_bias_(convolution.has_bias && convolution.product == Product::Output) {}

  void prepare(Operands operands, std::byte* scratch) const override {
    if (!layout_.resident) return;
    in_panels(scratch,
              [&](const Room& room, const Patch& panels) { transform_weights(operands, room, panels); });
  }

  void run(Operands operands, std::byte* scratch, int64_t /*first*/, int64_t count) const override {
    const int parts = parts_for(multiplications(count), parts_);
    // Parts that share columns each transform their weights.
    const int64_t chunks = divide_up(count * layout_.tiles_per_sample, layout_.chunk);
    const int across =
        layout_.resident ? 1 : static_cast<int>(std::clamp<int64_t>(parts / chunks, 1, n_blocks()));
    const int down = parts / across;
    in_parts(threads_, down * across, [&](int part) {
      const Room room = room_of(scratch, part);
      for_each_chunk(count, part / across, down, [&](int64_t tile, int64_t tiles) {
        const auto from_source = layout_.spreads ? scheme_.from_gradient : scheme_.from_input;
        from_source(room.source, bound(layout_.source, operands[0], 0), tile, tiles, channels_.k);
        Prefetch images;
        foresee(images, bound(layout_.target, operands[2], 0), tile, tiles);
        foresee(images, bound(layout_.source, operands[0], 0), tile + tiles, tiles);
        Prefetch* const prefetch = images.during(work_of(tiles, channels_.k, channels_.n));
        const int64_t end = boundary(n_blocks(), part % across + 1, across);
        for (int64_t block = boundary(n_blocks(), part % across, across); block < end; ++block) {
          const int64_t n = block * layout_.n_block;
          for_each_patch(0, channels_.k, n, [&](const Patch& patch) {
            multiply_points(operands, room, patch, tiles, prefetch);
          });
          const auto to_target = layout_.spreads ? scheme_.add_to_input : scheme_.to_output;
          to_target(bound(layout_.target, operands[2], n), room.target, tile, tiles, columns_at(n),
                    has_bias_ ? as(operands[3]) + n : nullptr);
        }
      });
    });
  }

 private:
  void transform_weights(Operands operands, const Room& room, const Patch& patch) const {
    for_each_panel(patch, room.weights, [&](const Patch& panel, Planes planes) {
      filters_.pack(room.taps, as(operands[1]), panel);
      scheme_.from_weights(planes, {room.taps, filters_.tap_stride()}, panel.k * channels_.width);
    });
  }

  void multiply_points(Operands operands, const Room& room, const Patch& patch, int64_t tiles,
                       Prefetch* prefetch) const {
    Prefetch weights;
    if (!layout_.resident) {
      transform_weights(operands, room, patch);
      const bool last = patch.first_k + patch.k == channels_.k;
      const int64_t n = patch.first_n + (last ? patch.n : 0);
      if (n < channels_.n)
        filters_.foresee(weights, as(operands[1]),
                         {0, last ? 0 : patch.first_k + patch.k, layout_.k_block, n, columns_at(n)});
      prefetch = weights.during(work_of(tiles, patch.k, patch.n));
    }
    Block block = {
        .m = tiles,
        .n = patch.n,
        .k = patch.k,
        .a = room.source.data + patch.first_k,
        .a_row = room.source.row_stride,
        .b = room.weights + (layout_.resident ? patch.first_n / channels_.width * panel_stride() : 0),
        .b_step = channels_.width,
        .b_panel = panel_stride(),
        .c = room.target.data,
        .c_row = room.target.row_stride,
        .accumulate = patch.first_k > 0,
        .prefetch = prefetch};
    for (int64_t point = 0; point < scheme_.points; ++point) {
      multiply(block);
      block.a += room.source.plane_stride;
      block.b += plane_stride();
      block.c += room.target.plane_stride;
    }
  }

  bool has_bias_;
};

class WinogradWeights final : public Winograd {
 public:
  WinogradWeights(const Convolution& convolution, const WinogradScheme& scheme, int threads)
      : Winograd(convolution, scheme, threads) {}

  void prepare(Operands /*operands*/, std::byte* scratch) const override {
    if (layout_.resident) partial_sums(scratch).clear();
  }

  void run(Operands operands, std::byte* scratch, int64_t first, int64_t count) const override {
    const int parts = parts_for(multiplications(count), parts_);
    // Parts divide the tiles if each has its own sums, and else the channels of both sides.
    const int across = layout_.resident ? 1 : static_cast<int>(std::min<int64_t>(parts, n_blocks())),
              down = parts / across;
    in_parts(threads_, down * across, [&](int part) {
      const Room room = room_of(scratch, part);
      const int64_t first_k = layout_.resident ? 0 : boundary(channels_.k, part / across, down, kLine);
      const int64_t end_k =
          layout_.resident ? channels_.k : boundary(channels_.k, part / across + 1, down, kLine);
      Planes inputs = room.source;
      inputs.data += first_k;
      for_each_chunk(
          count, layout_.resident ? part : 0, layout_.resident ? parts : 1, [&](int64_t tile, int64_t tiles) {
            scheme_.from_input(inputs, bound(layout_.source, operands[1], first_k), tile, tiles,
                               end_k - first_k);
            Prefetch images;
            foresee(images, bound(layout_.source, operands[1], 0), tile + tiles, tiles);
            foresee(images, bound(layout_.target, operands[0], 0), tile + tiles, tiles);
            Prefetch* const prefetch = images.during(work_of(tiles, channels_.k, channels_.n));
            const int64_t end = boundary(n_blocks(), part % across + 1, across);
            for (int64_t block = boundary(n_blocks(), part % across, across); block < end; ++block) {
              const int64_t n = block * layout_.n_block;
              scheme_.from_gradient(room.target, bound(layout_.target, operands[0], n), tile, tiles,
                                    columns_at(n));
              for_each_patch(first_k, end_k, n, [&](const Patch& patch) {
                if (layout_.resident) return multiply_points(room, patch, tiles, prefetch);
                Prefetch gradient;
                filters_.foresee(gradient, as(operands[2]), patch);
                multiply_points(room, patch, tiles, gradient.during(work_of(tiles, patch.k, patch.n)));
                transform_back(operands, room, patch, first > 0 || tile > 0);
              });
            }
          });
    });
  }

  void finish(Operands operands, std::byte* scratch) const override {
    if (!layout_.resident) return;
    partial_sums(scratch).fold();
    in_panels(scratch,
              [&](const Room& room, const Patch& panels) { transform_back(operands, room, panels, false); });
  }

 private:
  PartialSums partial_sums(std::byte* scratch) const {
    return {as(scratch), weight_floats_, part_floats_, parts_, threads_};
  }

  void multiply_points(const Room& room, const Patch& patch, int64_t tiles, Prefetch* prefetch) const {
    Block block = {.m = patch.k,
                   .n = patch.n,
                   .k = tiles,
                   .a = room.source.data + patch.first_k,
                   .a_row = 1,
                   .a_step = room.source.row_stride,
                   .b = room.target.data,
                   .b_step = room.target.row_stride,
                   .c = room.weights,
                   .c_row = channels_.width,
                   .c_panel = panel_stride(),
                   .accumulate = layout_.resident,
                   .prefetch = prefetch};
    for (int64_t point = 0; point < scheme_.points; ++point) {
      multiply(block);
      block.a += room.source.plane_stride;
      block.b += room.target.plane_stride;
      block.c += plane_stride();
    }
  }

  void transform_back(Operands operands, const Room& room, const Patch& patch, bool accumulate) const {
    for_each_panel(patch, room.weights, [&](const Patch& panel, Planes planes) {
      scheme_.to_weights({room.taps, filters_.tap_stride()}, planes, panel.k * channels_.width);
      filters_.unpack(as(operands[2]), room.taps, panel, accumulate);
    });
  }
};

}  // namespace

std::unique_ptr<Kernel> plan_winograd(const Convolution& convolution, int threads, double cycles_to_beat) {
  const auto suits = [](const Window& window, int64_t taps, const WinogradScheme& scheme) {
    if (scheme.only_two_pixels && (window.in != 2 || window.padding != 1)) return false;
    return window.taps == taps && window.stride == 1 && (window.dilation == 1 || taps == 1);
  };
  std::optional<WinogradScheme> best;
  for (int index = 0; index < kWinogradSchemes && convolution.groups == 1; ++index) {
    const WinogradScheme scheme = winograd_scheme(index);
    if (!suits(convolution.rows, scheme.row_taps, scheme) ||
        !suits(convolution.columns, scheme.column_taps, scheme))
      continue;
    const double cycles = WinogradLayout(convolution, scheme, threads).cycles;
    if (cycles >= cycles_to_beat) continue;
    best = scheme;
    cycles_to_beat = cycles;
  }
  if (!best) return nullptr;
  if (convolution.product == Product::WeightGradient)
    return std::make_unique<WinogradWeights>(convolution, *best, threads);
  return std::make_unique<WinogradImages>(convolution, *best, threads);
}

}  // namespace lockstep::compute
