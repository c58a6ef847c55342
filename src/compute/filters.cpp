#include "compute/filters.h"

#include "compute/copy.h"
#include "compute/microkernel.h"
#include "compute/planning.h"

namespace lockstep::compute {

Channels::Channels(const Convolution& convolution)
    : source(convolution.in_channels),
      target(convolution.out_channels),
      depthwise(convolution.groups == source && source == target),
      groups(depthwise ? 1 : convolution.groups) {
  if (convolution.product == Convolution::Product::InputGradient) std::swap(source, target);
  k = source / convolution.groups;
  n = target / groups;
  width = std::min(tiling().panel, round_up(n, tiling().lanes));
}

Filters::Filters(const Convolution& convolution, const std::vector<int64_t>& taps, int64_t k_block)
    : channels_(convolution),
      backward_(convolution.product == Convolution::Product::InputGradient && !channels_.depthwise),
      k_block_(k_block),
      taps_(convolution.rows.taps * convolution.columns.taps),
      used_taps_(std::ssize(taps)),
      places_(taps_, kNowhere) {
  const int64_t inputs = convolution.in_channels / convolution.groups;
  const bool channels_last = taps_ == 1 || (inputs > 1 && convolution.weight_strides[1] == 1);
  output_stride_ = inputs * taps_;
  input_stride_ = channels_last ? 1 : taps_;
  by_taps_ = channels_last && (backward_ || inputs >= kLine || inputs != k_block);
  for (int64_t i = 0; i < used_taps_; ++i) places_[taps[i]] = i * tap_stride();
  if (by_taps_ || backward_) return;

  std::vector<int32_t> places(k_block * taps_);
  for (int64_t k = 0; k < k_block; ++k) {
    for (int64_t tap = 0; tap < taps_; ++tap) {
      places[channels_last ? tap * k_block + k : k * taps_ + tap] =
          places_[tap] == kNowhere ? kNowhere : places_[tap] + k * channels_.width;
    }
  }
  places_ = std::move(places);
}

int64_t Filters::floats(int64_t n) const {
  return round_up(divide_up(n, channels_.width) * panel_stride(), kLine);
}

int64_t Filters::offset_of(const Patch& patch) const {
  if (backward_)
    return (patch.group * channels_.k + patch.first_k) * output_stride_ + patch.first_n * input_stride_;
  return (patch.group * channels_.n + patch.first_n) * output_stride_ + patch.first_k * input_stride_;
}

void Filters::foresee(Prefetch& prefetch, const float* weights, const Patch& patch) const {
  const int64_t outputs = backward_ ? patch.k : patch.n, inputs = backward_ ? patch.n : patch.k;
  const int64_t tap_stride = output_stride_ / taps_;
  weights += offset_of(patch);
  if (!by_taps_) return prefetch.add(View{weights, output_stride_}, outputs, inputs * taps_);
  if (used_taps_ == taps_) return prefetch.add(View{weights, tap_stride}, outputs * taps_, inputs);
  for (int64_t tap = 0; tap < taps_; ++tap)
    if (places_[tap] != kNowhere)
      prefetch.add(View{weights + tap * tap_stride, output_stride_}, outputs, inputs);
}

void Filters::pack(float* packed, const float* weights, const Patch& patch) const {
  const int64_t width = channels_.width;
  weights += offset_of(patch);
  if (by_taps_) {
    const View<const float> first = {weights, output_stride_, 1};
    for (int64_t tap = 0; tap < taps_; ++tap) {
      if (places_[tap] == kNowhere) continue;
      const View<const float> from = first.from(0, tap * (output_stride_ / taps_));
      pack_panels(packed + places_[tap], width, panel_stride(), backward_ ? from : from.transposed(), patch.k,
                  patch.n);
    }
  } else if (backward_) {
    for (int64_t k = 0; k < patch.k; ++k) {
      for (int64_t j = 0; j < patch.n; j += width) {
        scatter_columns(packed + j / width * panel_stride() + k * width, places_.data(),
                        weights + k * output_stride_ + j * taps_, taps_, std::min(width, patch.n - j), taps_);
      }
    }
  } else {
    for (int64_t j = 0; j < patch.n; j += width, packed += panel_stride()) {
      scatter_columns(packed, places_.data(), weights + j * output_stride_, output_stride_,
                      std::min(width, patch.n - j), patch.k * taps_);
    }
  }
}

void Filters::unpack(float* weights, const float* packed, const Patch& patch, bool accumulate) const {
  weights += offset_of(patch);
  for (int64_t j = 0; j < patch.n; j += channels_.width, packed += panel_stride()) {
    const int64_t n = std::min(channels_.width, patch.n - j);
    float* to = weights + j * output_stride_;
    if (!by_taps_) {
      gather_columns(to, output_stride_, packed, places_.data(), n, patch.k * taps_, accumulate);
      continue;
    }
    for (int64_t tap = 0; tap < taps_; ++tap, to += channels_.k) {
      if (places_[tap] != kNowhere) {
        copy({to, output_stride_}, {packed + places_[tap], 1, channels_.width}, n, patch.k, accumulate);
      } else if (!accumulate) {
        zero_uncached({to, output_stride_}, n, patch.k);
      }
    }
  }
}

}  // namespace lockstep::compute
