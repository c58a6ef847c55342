#include <utility>

#include "compute/direct_kernel.h"
#include "compute/partial_sums.h"

namespace lockstep::compute {
namespace {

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
    if (blocking_.resident) partial_sums(scratch).clear();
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
    partial_sums(scratch).fold();
    for (int64_t group = 0; group < channels_.groups; ++group)
      filters_.unpack(as(operands[2]), as(scratch) + group * group_floats(), patch_at(group), false);
  }

 private:
  PartialSums partial_sums(std::byte* scratch) const {
    return {as(scratch), weight_floats(), part_floats(), parts_, threads_};
  }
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

std::unique_ptr<Kernel> plan_direct_weights(const Convolution& convolution, int threads) {
  return std::make_unique<DirectWeights>(convolution, threads);
}

}  // namespace lockstep::compute
