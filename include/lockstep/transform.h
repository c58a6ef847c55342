#pragma once

#include <cstdint>
#include <vector>

namespace lockstep::data {

/// A pixel becomes (value / 255 - mean) / std. Each list has one value, or one a channel.
struct Normalization {
  std::vector<double> mean = {0};
  std::vector<double> std = {1};
};

enum class Crop {
  Center,
  /// Anywhere in the image and its padding.
  Random,
  /// A part with an aspect ratio of 3:4 to 4:3 and a random area, resized.
  RandomResized,
};

/// What is done to an image before it is normalised, in this order. Each step is torchvision's of that name.
struct Transform {
  /// The length of the shorter side. Resizing is bilinear and antialiased. 0: as it is.
  int64_t resize = 0;
  Crop crop = Crop::Center;
  /// The side of the square crop, which is black where it leaves the image. 0: no crop.
  int64_t size = 0;
  /// On each side, for Crop::Random.
  int64_t padding = 0;
  /// The smallest part of the image that Crop::RandomResized takes.
  double least_area = 0.08;
  /// Mirrors half of the images.
  bool flip = false;
  /// 1 turns colour to grey, and 3 grey to colour. 0: as they are, which for image files is 3.
  int64_t channels = 0;
};

}  // namespace lockstep::data
