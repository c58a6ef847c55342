#pragma once

// Making a batch from images of bytes that need no resizing, an element at a time, as a GPU does.

#include <cstdint>

#include "kernels/any_device.h"

namespace lockstep::kernels {

/// What is random about one input.
struct CropSample {
  int64_t index = 0;
  /// Of the image, in the output. The rest of that is black.
  int16_t left = 0, top = 0;
  bool mirrored = false;
};

struct CropJob {
  static constexpr int kMostChannels = 4;

  /// Both have interleaved channels.
  const uint8_t* images = nullptr;
  float* inputs = nullptr;
  const int64_t* labels = nullptr;
  int64_t* targets = nullptr;
  int image_width = 0, image_height = 0, width = 0, height = 0, channels = 0;
  float scale[kMostChannels] = {}, shift[kMostChannels] = {};

  LOCKSTEP_ELEMENTWISE int elements() const { return width * height * channels; }

  /// Writes an element of the input at `place` in the batch, and with the first its target.
  LOCKSTEP_ELEMENTWISE void write(const CropSample& sample, int64_t place, int element) const {
    const int channel = element % channels, column = element / channels % width;
    const int x = (sample.mirrored ? width - 1 - column : column) - sample.left;
    const int y = element / channels / width - sample.top;
    const bool inside = x >= 0 && x < image_width && y >= 0 && y < image_height;
    const float pixel =
        inside ? images[((sample.index * image_height + y) * image_width + x) * channels + channel] : 0;
    inputs[place * elements() + element] = pixel * scale[channel] + shift[channel];
    if (element == 0) targets[place] = labels[sample.index];
  }
};

}  // namespace lockstep::kernels
