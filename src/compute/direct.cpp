#include "compute/direct.h"

#include "compute/direct_kernel.h"
#include "compute/threads.h"

namespace lockstep::compute {
namespace {

using Product = Convolution::Product;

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

}  // namespace

Regions regions_of(const Convolution& convolution) {
  const Channels channels(convolution);
  return {convolution.rows, convolution.columns, convolution.product == Product::InputGradient,
          channels.source, channels.target};
}

Blocking blocking_of(const Channels& channels, int64_t taps, int64_t least_n, int parts) {
  const int64_t padded = round_up(channels.n, channels.width);
  if (channels.depthwise || channels.groups * taps * channels.k * padded <= 3 * kCachedFloats / 2)
    return {true, channels.k, channels.n};
  const int64_t most_k = std::min<int64_t>(kCachedFloats / (taps * std::min(padded, least_n)), 512);
  const int64_t k = std::min(channels.k, even_block(channels.k, most_k, kLine));
  const int64_t most_n = std::min(kCachedFloats / (taps * k), channels.groups * padded / parts);
  return {false, k, even_block(channels.n, most_n, channels.width)};
}

std::unique_ptr<Kernel> plan_direct(const Convolution& convolution, int threads) {
  if (convolution.product == Product::WeightGradient) return plan_direct_weights(convolution, threads);
  return std::make_unique<DirectImages>(convolution, threads);
}

double direct_cycles(const Convolution& convolution) {
  const Channels channels(convolution);
  const double vectors = channels.groups * divide_up(channels.n, tiling().lanes);
  return 0.55 * convolution.batch * regions_of(convolution).contacts * channels.k * vectors;
}

}  // namespace lockstep::compute
