#include <ATen/ATen.h>
#include <fmt/format.h>

#include "kernels/normalize.h"
#include "lockstep/data.h"

namespace lockstep::data {
namespace {

// The coefficients repeat over this many pixels: long enough for vector code, short enough for the cache.
constexpr int64_t kTilePixels = 1024;

int64_t common_size(const at::Tensor& inputs, const at::Tensor& targets) {
  if (inputs.dim() == 0 || targets.dim() == 0 || inputs.size(0) != targets.size(0)) {
    throw InputError(c10::str("inputs of shape ", inputs.sizes(), " and targets of shape ", targets.sizes(),
                              " do not have the same number of samples"));
  }
  return inputs.size(0);
}

at::Tensor rows(const at::Tensor& tensor, at::IntArrayRef indices) {
  return tensor.index_select(0, at::tensor(indices, at::TensorOptions(at::kLong).device(tensor.device())));
}

double of_channel(const std::vector<double>& values, int64_t channel, int64_t channels) {
  if (values.size() == 1) return values[0];
  if (std::ssize(values) == channels) return values[channel];
  throw InputError(fmt::format("the normalisation has {} values for {} channels", values.size(), channels));
}

}  // namespace

Dataset::Dataset(int64_t size, Gather gather)
    : Dataset(size,
              [gather = std::move(gather)](at::IntArrayRef indices, uint64_t) { return gather(indices); }) {}

Dataset Dataset::with_prefetch() const {
  Dataset copy = *this;
  copy.prefetch_ = true;
  return copy;
}

Dataset::Dataset(const at::Tensor& inputs, const at::Tensor& targets)
    : Dataset(common_size(inputs, targets),
              [=](at::IntArrayRef indices) { return Batch{rows(inputs, indices), rows(targets, indices)}; }) {
}

Dataset Dataset::images(const at::Tensor& pixels, const at::Tensor& targets,
                        const Normalization& normalization) {
  if (pixels.dim() != 4 || pixels.scalar_type() != at::kByte || !pixels.is_cpu() || pixels.size(1) == 0) {
    throw InputError(c10::str("images must be CPU bytes shaped [samples, channels, height, width], not a ",
                              pixels.toString(), pixels.sizes()));
  }
  const int64_t channels = pixels.size(1);
  std::vector<float> scale, shift;
  for (int64_t i = 0; i < kTilePixels * channels; ++i) {
    const double std = of_channel(normalization.std, i % channels, channels);
    if (!(std > 0)) throw InputError(fmt::format("the normalisation's std is {}, but must be above 0", std));
    scale.push_back(1 / (255 * std));
    shift.push_back(-of_channel(normalization.mean, i % channels, channels) / std);
  }
  const at::Tensor interleaved = pixels.permute({0, 2, 3, 1}).contiguous();
  return {common_size(pixels, targets), [=](at::IntArrayRef indices) {
            const int64_t height = interleaved.size(1), width = interleaved.size(2);
            const int64_t length = height * width * channels;
            const at::Tensor inputs = at::empty({std::ssize(indices), channels, height, width}, at::kFloat,
                                                at::MemoryFormat::ChannelsLast);
            const auto* from = interleaved.const_data_ptr<uint8_t>();
            auto* to = inputs.data_ptr<float>();
            for (size_t i = 0; i < indices.size(); ++i) {
              kernels::normalize(from + indices[i] * length, to + i * length, length, scale, shift);
            }
            return Batch{inputs, rows(targets, indices)};
          }};
}

Batch Dataset::batch(at::IntArrayRef indices, uint64_t key) const {
  for (const int64_t index : indices) {
    if (index >= 0 && index < size_) continue;
    throw InputError(fmt::format("there is no sample {} in a data set of {}", index, size_));
  }
  return gather_(indices, key);
}

}  // namespace lockstep::data
