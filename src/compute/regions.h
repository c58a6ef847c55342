#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "compute/window.h"

namespace lockstep::compute {

/// A tap that meets no padding, and how far its source lies from the first such tap's.
struct Contact {
  int64_t tap, source;
};

/// Evenly spaced targets along one side, which all have the same contacts.
struct Zone {
  int64_t count, target, target_step, source, source_step;
  std::vector<Contact> contacts;
};

/// Each target is in one zone. Targets are outputs and sources are inputs, or the reverse if `backward`.
std::vector<Zone> zones_of(const Window& window, bool backward);

/// The pixels of all samples that lie in one zone of rows and one of columns. Distances are in elements.
struct Region {
  struct Side {
    int64_t count, source_step, target_step;
  };

  /// Samples and the two sides of an image, but with sides of 1 in front, so that runs are long.
  std::array<Side, 3> sides;
  int64_t source, target;
  int64_t pixels_per_sample;
  /// Here a tap is a position in `Regions::taps`.
  std::vector<Contact> contacts;

  /// Calls body(source, target, count) for pixels `begin` to `end`, in runs along the last side.
  template <class Body>
  void for_each_run(int64_t begin, int64_t end, const Body& body) const {
    const auto [outer, middle, inner] = sides;
    int64_t i = begin / inner.count / middle.count, j = begin / inner.count % middle.count;
    for (int64_t k = begin % inner.count; begin < end; k = 0) {
      const int64_t count = std::min(inner.count - k, end - begin);
      body(source + i * outer.source_step + j * middle.source_step + k * inner.source_step,
           target + i * outer.target_step + j * middle.target_step + k * inner.target_step, count);
      begin += count;
      if (++j == middle.count) j = 0, ++i;
    }
  }
};

/// Divides channels-last images so that no work is spent on padding.
struct Regions {
  Regions(const Window& rows, const Window& columns, bool backward, int64_t source_channels,
          int64_t target_channels);

  std::vector<Region> all;
  /// Those that any region uses, each as its row * columns.taps + its column.
  std::vector<int64_t> taps;
  /// In one sample: the pixels of the largest region, and the contacts of all pixels.
  int64_t largest = 0, contacts = 0;
};

}  // namespace lockstep::compute
