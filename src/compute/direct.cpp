// Within a region, every pixel meets the same taps, so a convolution is a matrix product whose operand `a` is
// read from the image where it lies. For the output and the input's gradient, pixels are its rows and taps
// its stretches. For the weight's gradient it is the reverse.
//
// Small weights, or the sums of their gradient, stay in scratch from prepare() to finish(), and threads
// divide the pixels. Large ones pass through the cache a patch at a time in each run(), and threads divide
// the patches.

#include "compute/direct.h"

#include <utility>

#include "compute/copy.h"
#include "compute/filters.h"
#include "compute/microkernel.h"
#include "compute/planning.h"
#include "compute/regions.h"
#include "compute/threads.h"

namespace lockstep::compute {
namespace {

using Product = Convolution::Product;

// The most pixels in one call of the microkernel.
constexpr int64_t kPixels = 5 * kRowChunk;

Regions regions_of(const Convolution& convolution) {
  const Channels channels(convolution);
  return {convolution.rows, convolution.columns, convolution.product == Product::InputGradient,
          channels.source, channels.target};
}

struct Blocking {
  bool resident;
  int64_t k, n;
};

/// A patch that is not resident has at least `least_n` columns, where there are so many.
Blocking blocking_of(const Channels& channels, int64_t taps, int64_t least_n, int parts) {
  const int64_t padded = round_up(channels.n, channels.width);
  if (channels.depthwise || channels.groups * taps * channels.k * padded <= 3 * kCachedFloats / 2)
    return {true, channels.k, channels.n};

  const int64_t most_k = std::min<int64_t>(kCachedFloats / (taps * std::min(padded, least_n)), 512);
  const int64_t k = std::min(channels.k, even_block(channels.k, most_k, kLine));
  const int64_t most_n = std::min(kCachedFloats / (taps * k), channels.groups * padded / parts);
  return {false, k, even_block(channels.n, most_n, channels.width)};
}

class Direct : public Kernel {
 public:
  int64_t grain() const override {
    // A patch should serve some hundreds of pixels, and a region should fill some tiles.
    const int64_t uses = std::max<int64_t>(regions_.contacts / taps(), 1);
    const int64_t for_weights = divide_up<int64_t>(!blocking_.resident   ? 1024
                                                   : channels_.depthwise ? 1
                                                                         : 96,
                                                   uses);
    const int64_t pixels_at_edge = regions_.contacts / taps() - regions_.largest;
    return std::min(batch_, std::max(for_weights, pixels_at_edge > regions_.largest / 4 ? 6 : int64_t{1}));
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

/// The output, or the input's gradient.
class DirectImages final : public Direct {
 public:
  DirectImages(const Convolution& convolution, int threads)
      : Direct(convolution, threads, 64),
        has_bias_(convolution.has_bias && convolution.product == Product::Output) {
    for (const Region& region : regions_.all) {
      // With one channel, a row of taps makes one stretch.
      const int64_t a_step = channels_.k == 1 && region.contacts.size() > 1 ? region.contacts[1].source : 1;
      sums_.push_back({a_step, stretches_of(region, a_step, blocking_.k),
                       stretches_of(region, a_step, patch_at(k_blocks() - 1).k)});
    }
  }

  size_t scratch_bytes() const override {
    return (blocking_.resident ? 1 : parts_) * weight_floats() * sizeof(float);
  }

  void prepare(Operands operands, std::byte* scratch) const override {
    for (int64_t group = 0; blocking_.resident && group < channels_.groups; ++group)
      filters_.pack(as(scratch) + group * group_floats(), as(operands[1]), patch_at(group));
  }

  void run(Operands operands, std::byte* scratch, int64_t /*first*/, int64_t count) const override {
    const int parts = parts_for(multiplications(count), parts_);

    if (blocking_.resident) {
      return in_parts(threads_, parts, [&](int part) {
        convolve(operands, {count, part, parts}, as(scratch), patch_at(0), channels_.groups);
      });
    }
    const int64_t columns = patches() / k_blocks();
    const int across = static_cast<int>(std::min<int64_t>(parts, columns)), down = parts / across;
    in_parts(threads_, down * across, [&](int part) {
      float* packed = as(scratch) + part * weight_floats();
      const int64_t end = boundary(columns, part % across + 1, across) * k_blocks();
      for (int64_t index = boundary(columns, part % across, across) * k_blocks(); index < end; ++index) {
        filters_.pack(packed, as(operands[1]), patch_at(index));
        Prefetch next;
        if (index + 1 < end) filters_.foresee(next, as(operands[1]), patch_at(index + 1));
        Prefetch* const weights = next.during(multiply_adds(count) / patches() / down);
        convolve(operands, {count, part / across, down, weights}, packed, patch_at(index), 1);
      }
    });
  }

 private:
  /// What a region's pixels add up.
  struct Sum {
    int64_t a_step;
    std::vector<Stretch> in_whole_block, in_last_block;
  };

  std::vector<Stretch> stretches_of(const Region& region, int64_t a_step, int64_t k) const {
    std::vector<Stretch> stretches;
    for (const Contact& contact : region.contacts) {
      const Stretch next = {contact.source, contact.tap * filters_.tap_stride(), k};
      Stretch* last = stretches.empty() ? nullptr : &stretches.back();
      if (last && next.a == last->a + last->steps * a_step &&
          next.b == last->b + last->steps * channels_.width) {
        last->steps += k;
      } else {
        stretches.push_back(next);
      }
    }
    return stretches;
  }

  /// With `patch` of each of `groups` groups.
  void convolve(Operands operands, const Share& share, const float* packed, const Patch& patch,
                int64_t groups) const {
    std::array<Row, kPixels> rows;
    const int64_t most = patch.n > channels_.width && !channels_.depthwise ? kRowChunk : kPixels;
    for_each_batch(share, most, 12, [&](size_t index, int64_t begin, int64_t end) {
      const Region& region = regions_.all[index];
      Row* row = rows.data();
      region.for_each_run(begin, end,
                          [&row, side = region.sides[2]](int64_t source, int64_t target, int64_t count) {
                            for (int64_t i = 0; i < count; ++i)
                              *row++ = {source + i * side.source_step, target + i * side.target_step};
                          });
      const Sum& sum = sums_[index];
      for (int64_t group = 0; group < groups; ++group) {
        const int64_t column = target_offset(patch) + group * channels_.n;
        multiply({.form = form(),
                  .m = end - begin,
                  .n = patch.n,
                  .a = as(operands[0]) + source_offset(patch) + group * channels_.k,
                  .a_step = sum.a_step,
                  .b = packed + group * group_floats(),
                  .b_step = channels_.width,
                  .b_panel = filters_.panel_stride(),
                  .c = as(operands[2]) + column,
                  .rows = rows.data(),
                  .stretches = patch.k == blocking_.k ? sum.in_whole_block : sum.in_last_block,
                  .bias = has_bias_ && patch.first_k == 0 ? as(operands[3]) + column : nullptr,
                  .accumulate = patch.first_k > 0,
                  .prefetch = share.prefetch});
      }
    });
  }

  bool has_bias_;
  std::vector<Sum> sums_;
};

class DirectWeights final : public Direct {
 public:
  DirectWeights(const Convolution& convolution, int threads)
      : Direct(convolution, threads, convolution.rows.taps * convolution.columns.taps > 1 ? 64 : 256) {
    // Pixels that lie far apart would meet in a few of the cache's sets.
    copies_gradient_ = channels_.target > 4 * kLine && channels_.n > kLine && !channels_.depthwise;
    const bool by_taps = k_blocks() > 1 || channels_.k >= kRowChunk;
    copies_input_ =
        by_taps && copies_gradient_ && channels_.source > 8 * kLine && blocking_.n > 2 * channels_.width;
    if (by_taps) return;
    for (const Region& region : regions_.all) {
      std::vector<Row>& rows = rows_.emplace_back();
      for (const Contact& contact : region.contacts)
        for (int64_t k = 0; k < channels_.k; ++k)
          rows.push_back({contact.source + k, contact.tap * filters_.tap_stride() + k * channels_.width});
    }
  }

  size_t scratch_bytes() const override { return parts_ * part_floats() * sizeof(float); }

  void prepare(Operands /*operands*/, std::byte* scratch) const override {
    for (int part = 0; blocking_.resident && part < parts_; ++part)
      std::fill_n(as(scratch) + part * part_floats(), weight_floats(), 0.0F);
  }

  void run(Operands operands, std::byte* scratch, int64_t first, int64_t count) const override {
    const int parts = parts_for(multiplications(count), parts_);

    in_parts(threads_, parts, [&](int part) {
      float* sums = as(scratch) + part * part_floats();
      if (blocking_.resident)
        return add_up(operands, {count, part, parts}, sums, patch_at(0), channels_.groups);
      for (int64_t i = boundary(patches(), part, parts); i < boundary(patches(), part + 1, parts); ++i) {
        std::fill_n(sums, weight_floats(), 0.0F);
        Prefetch gradient;
        filters_.foresee(gradient, as(operands[2]), patch_at(i));
        Prefetch* const weights = gradient.during(multiply_adds(count) / patches());
        add_up(operands, {count, 0, 1, weights}, sums, patch_at(i), 1);
        filters_.unpack(as(operands[2]), sums, patch_at(i), first > 0);
      }
    });
  }

  void finish(Operands operands, std::byte* scratch) const override {
    if (!blocking_.resident) return;
    for (int part = 1; part < parts_; ++part)
      copy({as(scratch)}, {as(scratch) + part * part_floats()}, 1, weight_floats(), true);
    for (int64_t group = 0; group < channels_.groups; ++group)
      filters_.unpack(as(operands[2]), as(scratch) + group * group_floats(), patch_at(group), false);
  }

 private:
  int64_t gradient_floats() const {
    return copies_gradient_ ? kPixels * round_up(blocking_.n, channels_.width) : 0;
  }
  int64_t part_floats() const {
    return weight_floats() + gradient_floats() + (copies_input_ ? kPixels * kRowChunk : 0);
  }

  void add_up(Operands operands, const Share& share, float* sums, const Patch& patch, int64_t groups) const {
    std::array<Stretch, kPixels> runs;
    for_each_batch(share, kPixels, kRowChunk, [&](size_t index, int64_t begin, int64_t end) {
      if (regions_.all[index].contacts.empty()) return;
      for (int64_t group = 0; group < groups; ++group) {
        Stretch* run = runs.data();
        regions_.all[index].for_each_run(begin, end, [&](int64_t source, int64_t target, int64_t count) {
          *run++ = {source, target, count};
        });
        Patch own = patch;
        own.group += group;
        add_runs(operands, index, {runs.data(), run}, own, sums + group * group_floats(),
                 sums + weight_floats(), share.prefetch);
      }
    });
  }

  void add_runs(Operands operands, size_t index, std::span<Stretch> runs, const Patch& patch, float* sums,
                float* copies, Prefetch* prefetch) const {
    const Region& region = regions_.all[index];
    const int64_t width = channels_.width;
    Block block = {.form = form(),
                   .m = patch.k,
                   .n = patch.n,
                   .a = as(operands[1]) + source_offset(patch),
                   .a_row = 1,
                   .a_step = region.sides[2].source_step,
                   .b = as(operands[0]) + target_offset(patch),
                   .b_step = region.sides[2].target_step,
                   .c = sums,
                   .c_row = width,
                   .c_panel = filters_.panel_stride(),
                   .stretches = runs,
                   .accumulate = true,
                   .prefetch = prefetch};
    if (copies_gradient_) {
      for (int64_t at = 0; Stretch& run : runs) {
        pack_panels(copies + at, width, kPixels * width, {block.b + run.b, block.b_step}, run.steps, patch.n);
        run.b = std::exchange(at, at + run.steps * width);
      }
      block.b = copies;
      block.b_step = width;
      block.b_panel = kPixels * width;
    }
    if (!rows_.empty()) {
      block.m = std::ssize(rows_[index]);
      block.rows = rows_[index].data();
      return multiply(block);
    }
    for (const Contact& contact : region.contacts) {
      Block of_tap = block;
      of_tap.a += contact.source;
      of_tap.c += contact.tap * filters_.tap_stride();
      copies_input_ ? multiply_copied(of_tap, copies + gradient_floats()) : multiply(of_tap);
    }
  }

  /// Gathers a few rows of `a` at a time. `b` has been copied, so its steps follow each other.
  static void multiply_copied(const Block& block, float* rows) {
    for (int64_t row = 0; row < block.m; row += kRowChunk) {
      Block part = block;
      part.m = std::min(kRowChunk, block.m - row);
      for (const Stretch& run : std::exchange(part.stretches, {})) {
        copy({rows + part.k * kRowChunk, kRowChunk}, View{block.a + run.a + row, block.a_step}, run.steps,
             part.m);
        part.k += run.steps;
      }
      part.a = rows;
      part.a_step = kRowChunk;
      part.c += row * block.c_row;
      multiply(part);
    }
  }

  bool copies_gradient_, copies_input_;
  // For each region, if a tap has few input channels: a row for each contact and input channel.
  std::vector<std::vector<Row>> rows_;
};

}  // namespace

std::unique_ptr<Kernel> plan_direct(const Convolution& convolution, int threads) {
  if (convolution.product == Product::WeightGradient)
    return std::make_unique<DirectWeights>(convolution, threads);
  return std::make_unique<DirectImages>(convolution, threads);
}

double direct_cycles(const Convolution& convolution) {
  const Channels channels(convolution);
  const double vectors = channels.groups * divide_up(channels.n, tiling().lanes);
  return 0.55 * convolution.batch * regions_of(convolution).contacts * channels.k * vectors;
}

}  // namespace lockstep::compute
