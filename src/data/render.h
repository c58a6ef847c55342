#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "data/pixels.h"
#include "kernels/crop.h"
#include "lockstep/transform.h"

namespace lockstep::data {

/// Turns one image into one input of a model. It works out first which of the pixels are needed, so that a
/// decoder can skip the rest.
class Renderer {
 public:
  /// Returns the image's pixels from the corner of `area`.
  using Fetch = std::function<Pixels(Rect area)>;

  /// For images of this many channels. Throws an InputError for options that make no sense.
  Renderer(const Transform& transform, const Normalization& normalization, int channels);

  int channels() const { return channels_; }
  Size output_size(Size image) const;
  /// Writes output_size() interleaved pixels. Whatever is random follows from `key`.
  void render(Size image, uint64_t key, const Fetch& fetch, float* out) const;

  /// The same as a job with no addresses, if such images are only cropped, flipped and normalised.
  std::optional<kernels::CropJob> as_crop(Size image) const;
  kernels::CropSample crop_of(Size image, int64_t index, uint64_t key) const;

 private:
  Transform transform_;
  int source_channels_, channels_;
  std::vector<float> scale_, shift_;
};

/// The shorter side down to which an image may be reduced before this transform, or 0 if it may not.
int least_side(const Transform& transform);

}  // namespace lockstep::data
