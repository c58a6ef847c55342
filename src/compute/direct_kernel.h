// Within a region, every pixel meets the same taps, so a convolution is a matrix product whose operand `a` is
// read from the image where it lies. For the output and the input's gradient, pixels are its rows and taps
// its stretches. For the weight's gradient it is the reverse.
//
// Small weights, or the sums of their gradient, stay in scratch from prepare() to finish(), and threads
// divide the pixels. Large ones pass through the cache a patch at a time in each run(), and threads divide
// the patches.

#pragma once

#include "compute/filters.h"
#include "compute/kernel.h"
#include "compute/microkernel.h"
#include "compute/planning.h"
#include "compute/regions.h"

namespace lockstep::compute {

/// The most pixels in one call of the microkernel.
inline constexpr int64_t kPixels = 5 * kRowChunk;

Regions regions_of(const Convolution& convolution);

/// How the channels of a group are cut into patches. Resident weights are one patch for each group.
struct Blocking {
  bool resident;
  int64_t k, n;
};

/// A patch that is not resident has at least `least_n` columns, where there are so many.
Blocking blocking_of(const Channels& channels, int64_t taps, int64_t least_n, int parts);

class Direct : public Kernel {
 public:
  int64_t grain() const override {
    // A patch should serve some hundreds of pixels, and a region should fill some tiles.
    const int64_t uses = std::max<int64_t>(regions_.contacts / taps(), 1);
    const int64_t pixels = blocking_.resident ? 2 * kRowChunk * parts_ : 1024;
    const bool mostly_edges = uses - regions_.largest > regions_.largest / 4;
    return std::min(batch_, std::max<int64_t>(divide_up(pixels, uses), mostly_edges ? 6 : 1));
  }

 protected:
  Direct(const Convolution& convolution, int threads, int64_t least_n)
      : batch_(convolution.batch),
        channels_(convolution),
        regions_(regions_of(convolution)),
        threads_(threads),
        parts_(parts_for(multiplications(batch_), threads)),
        blocking_(blocking_of(channels_, taps(), least_n, parts_)),
        filters_(convolution, regions_.taps, blocking_.k) {}

  int64_t taps() const { return std::max<int64_t>(std::ssize(regions_.taps), 1); }
  int64_t multiplications(int64_t samples) const {
    return samples * regions_.contacts * channels_.k * channels_.groups * round_up(channels_.n, kLine);
  }
  int64_t multiply_adds(int64_t samples) const { return multiplications(samples) / tiling().lanes; }
  int64_t group_floats() const { return filters_.floats(blocking_.n); }
  int64_t weight_floats() const { return (blocking_.resident ? channels_.groups : 1) * group_floats(); }
  int64_t k_blocks() const { return divide_up(channels_.k, blocking_.k); }
  int64_t n_blocks() const { return divide_up(channels_.n, blocking_.n); }
  int64_t patches() const { return channels_.groups * n_blocks() * k_blocks(); }

  Patch patch_at(int64_t index) const {
    const int64_t k = index % k_blocks() * blocking_.k, n = index / k_blocks() % n_blocks() * blocking_.n;
    return {index / k_blocks() / n_blocks(), k, std::min(blocking_.k, channels_.k - k), n,
            std::min(blocking_.n, channels_.n - n)};
  }

  Block::Form form() const { return channels_.depthwise ? Block::Form::Columnwise : Block::Form::Plain; }
  int64_t source_offset(const Patch& patch) const { return patch.group * channels_.k + patch.first_k; }
  int64_t target_offset(const Patch& patch) const { return patch.group * channels_.n + patch.first_n; }

  /// A part's share of a slice's pixels.
  struct Share {
    int64_t samples;
    int part, parts;
    Prefetch* prefetch;
  };

  /// Calls body(region's index, begin, end) for at most `most` pixels at a time, in multiples of `unit`. It
  /// advances through all regions together, in rounds, as they read the same sources.
  template <class Body>
  void for_each_batch(const Share& share, int64_t most, int64_t unit, const Body& body) const {
    const int64_t own = divide_up(share.samples * regions_.largest, share.parts * kPixels),
                  rounds = own * share.parts;
    for (int64_t round = share.part * own; round < (share.part + 1) * own; ++round) {
      for (size_t index = 0; index < regions_.all.size(); ++index) {
        const int64_t pixels = share.samples * regions_.all[index].pixels_per_sample;
        const int64_t end = boundary(pixels, round + 1, rounds, unit);
        for (int64_t begin = boundary(pixels, round, rounds, unit); begin < end; begin += most)
          body(index, begin, std::min(end, begin + most));
      }
    }
  }

  int64_t batch_;
  Channels channels_;
  Regions regions_;
  int threads_, parts_;
  Blocking blocking_;
  Filters filters_;
};

std::unique_ptr<Kernel> plan_direct_weights(const Convolution& convolution, int threads);

}  // namespace lockstep::compute
