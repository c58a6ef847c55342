#include "data/render.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/normalize.h"
#include "kernels/resample.h"
#include "lockstep/error.h"

namespace lockstep::data {
namespace {

// The coefficients repeat over this many pixels: long enough for vector code, short enough for the cache.
constexpr int kTilePixels = 1024;
constexpr int64_t kMostSide = 16384;
constexpr double kMostAspect = 4.0 / 3;

// SplitMix64: neighbouring keys give unrelated streams, and starting one costs nothing.
class Random {
 public:
  explicit Random(uint64_t key) : state_(key) { state_ = next(); }

  int64_t up_to(int64_t most) { return next() % (most + 1); }
  double between(double low, double high) { return low + (high - low) * (next() >> 11) * 0x1p-53; }

 private:
  uint64_t next() {
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }

  uint64_t state_;
};

// The pixels from `start` on, `length` of them, are resized to `scaled`. The output begins at `offset` in
// that.
struct Axis {
  int start, length;
  int64_t scaled, offset = 0;

  // The part of an output of this length that the image covers.
  int first(int output) const { return std::clamp<int64_t>(-offset, 0, output); }
  int count(int output) const { return std::clamp<int64_t>(scaled - offset, 0, output) - first(output); }
};

struct Plan {
  Axis x, y;
  bool mirrored = false;
};

Plan resized(Size image, int64_t shorter_side) {
  const int shorter = std::min(image.width, image.height);
  const auto axis = [&](int length) {
    return Axis{0, length, shorter_side > 0 ? shorter_side * length / shorter : length};
  };
  return {axis(image.width), axis(image.height)};
}

Plan random_part(Size image, const Transform& transform, Random& random) {
  const auto part = [&](int x, int y, int width, int height) {
    return Plan{{x, width, transform.size}, {y, height, transform.size}};
  };
  for (int attempt = 0; attempt < 10; ++attempt) {
    const double area = image.area() * random.between(transform.least_area, 1);
    const double aspect = std::pow(kMostAspect, random.between(-1, 1));
    const int width = std::lround(std::sqrt(area * aspect)), height = std::lround(std::sqrt(area / aspect));
    if (width < 1 || height < 1 || width > image.width || height > image.height) continue;
    const int x = random.up_to(image.width - width);
    return part(x, random.up_to(image.height - height), width, height);
  }
  const int width = std::min<int>(image.width, std::lround(image.height * kMostAspect));
  const int height = std::min<int>(image.height, std::lround(image.width * kMostAspect));
  return part((image.width - width) / 2, (image.height - height) / 2, width, height);
}

Plan cropped(Size image, const Transform& transform, Random& random) {
  if (transform.crop == Crop::RandomResized) return random_part(image, transform, random);
  Plan plan = resized(image, transform.resize);
  if (transform.size == 0) return plan;
  for (Axis* axis : {&plan.x, &plan.y}) {
    const int64_t spare = axis->scaled - transform.size;
    if (transform.crop == Crop::Random && spare + 2 * transform.padding >= 0) {
      axis->offset = random.up_to(spare + 2 * transform.padding) - transform.padding;
    } else {
      axis->offset = spare < 0 ? spare / 2 : std::llrint(spare / 2.0);  // as torchvision rounds
    }
  }
  return plan;
}

Plan plan_for(Size image, const Transform& transform, uint64_t key) {
  Random random(key);
  Plan plan = cropped(image, transform, random);
  plan.mirrored = transform.flip && random.up_to(1) == 1;
  return plan;
}

void draw(const Plan& plan, const Renderer::Fetch& fetch, Size size, int channels, uint8_t* out) {
  const auto& [x, y, mirrored] = plan;
  const int left = x.first(size.width), top = y.first(size.height);
  const int width = x.count(size.width), height = y.count(size.height);
  const ptrdiff_t stride = ptrdiff_t{size.width} * channels;
  if (Size{width, height} != size) std::memset(out, 0, stride * size.height);
  if (width == 0 || height == 0) return;
  out += top * stride + left * channels;
  if (x.scaled == x.length && y.scaled == y.length) {
    const Pixels source = fetch({static_cast<int>(x.start + x.offset + left),
                                 static_cast<int>(y.start + y.offset + top), width, height});
    for (int row = 0; row < height; ++row)
      std::memcpy(out + row * stride, source.from(0, row).data, static_cast<size_t>(width) * channels);
    return;
  }
  const kernels::Taps columns(x.length, x.scaled, x.offset + left, width);
  const kernels::Taps rows(y.length, y.scaled, y.offset + top, height);
  const Pixels source = fetch({x.start + columns.begin, y.start + rows.begin, columns.length, rows.length});
  kernels::resample(source.data, source.stride, channels, columns, rows, out, stride);
}

// A `Channels` of 0 stands for any.
template <int Channels>
void mirror(const uint8_t* from, Size size, int channels, uint8_t* to) {
  const size_t pixel = Channels > 0 ? Channels : channels;
  for (int y = 0; y < size.height; ++y, from += size.width * pixel) {
    for (int x = size.width - 1; x >= 0; --x, to += pixel) std::memcpy(to, from + x * pixel, pixel);
  }
}

void to_grey(const uint8_t* from, size_t count, uint8_t* to) {
  for (size_t i = 0; i < count; ++i, from += kRgb)  // ITU-R 601, in 16 bits
    to[i] = (from[0] * 19595 + from[1] * 38470 + from[2] * 7471 + 0x8000) >> 16;
}

void to_colour(const uint8_t* from, size_t count, uint8_t* to) {
  for (size_t i = 0; i < count; ++i) std::memset(to + i * kRgb, from[i], kRgb);
}

double of_channel(const std::vector<double>& values, int channel, int channels) {
  if (values.size() == 1) return values[0];
  if (std::ssize(values) == channels) return values[channel];
  throw InputError(fmt::format("the normalisation has {} values for {} channels", values.size(), channels));
}

void check(const Transform& transform, int channels) {
  for (const int64_t length : {transform.resize, transform.size, transform.padding}) {
    if (length < 0 || length > kMostSide)
      throw InputError(fmt::format("a transform's lengths must be 0 to {}, not {}", kMostSide, length));
  }
  if (transform.crop != Crop::Center && transform.size == 0) throw InputError("a random crop needs a size");
  if (transform.crop != Crop::Random && transform.padding > 0)
    throw InputError("padding is for Crop::Random");
  if (!(transform.least_area > 0 && transform.least_area <= 1))
    throw InputError(
        fmt::format("least_area is {}, but must be above 0 and at most 1", transform.least_area));
  const auto wanted = transform.channels;
  if (wanted != 0 && wanted != channels && !(wanted == 1 && channels == kRgb) &&
      !(wanted == kRgb && channels == 1))
    throw InputError(fmt::format("cannot turn images of {} channels into {}", channels, wanted));
}

}  // namespace

Renderer::Renderer(const Transform& transform, const Normalization& normalization, int channels)
    : transform_(transform),
      source_channels_(channels),
      channels_(transform.channels > 0 ? transform.channels : channels) {
  check(transform, channels);
  for (int i = 0; i < kTilePixels * channels_; ++i) {
    const double std = of_channel(normalization.std, i % channels_, channels_);
    if (!(std > 0)) throw InputError(fmt::format("the normalisation's std is {}, but must be above 0", std));
    scale_.push_back(1 / (255 * std));
    shift_.push_back(-of_channel(normalization.mean, i % channels_, channels_) / std);
  }
}

Size Renderer::output_size(Size image) const {
  if (const int side = transform_.size; side > 0) return {side, side};
  const auto [x, y, mirrored] = resized(image, transform_.resize);
  if (transform_.resize > 0 && std::max(x.scaled, y.scaled) > kMostSide)
    throw InputError(fmt::format("resizing gives {} x {} pixels: add a crop", x.scaled, y.scaled));
  return {static_cast<int>(x.scaled), static_cast<int>(y.scaled)};
}

void Renderer::render(Size image, uint64_t key, const Fetch& fetch, float* out) const {
  const Size size = output_size(image);
  const size_t room = size.area() * std::max(channels_, source_channels_);
  thread_local std::vector<uint8_t> scratch;
  scratch.resize(std::max(scratch.size(), 2 * room));
  uint8_t *current = scratch.data(), *spare = current + room;

  const Plan plan = plan_for(image, transform_, key);
  draw(plan, fetch, size, source_channels_, current);
  if (plan.mirrored) {
    (source_channels_ == kRgb ? mirror<kRgb>
     : source_channels_ == 1  ? mirror<1>
                              : mirror<0>)(current, size, source_channels_, spare);
    std::swap(current, spare);
  }
  if (channels_ != source_channels_) {
    (channels_ == 1 ? to_grey : to_colour)(current, size.area(), spare);
    std::swap(current, spare);
  }
  kernels::normalize(current, out, size.area() * channels_, scale_, shift_);
}

std::optional<kernels::CropJob> Renderer::as_crop(Size image) const {
  const auto [x, y, mirrored] = resized(image, transform_.resize);
  if (transform_.crop == Crop::RandomResized || x.scaled != x.length || y.scaled != y.length ||
      std::max(image.width, image.height) + transform_.padding > kMostSide || channels_ != source_channels_ ||
      channels_ > kernels::CropJob::kMostChannels) {
    return std::nullopt;
  }
  const Size size = output_size(image);
  kernels::CropJob job{.image_width = image.width,
                       .image_height = image.height,
                       .width = size.width,
                       .height = size.height,
                       .channels = channels_};
  std::copy_n(scale_.begin(), channels_, job.scale);
  std::copy_n(shift_.begin(), channels_, job.shift);
  return job;
}

kernels::CropSample Renderer::crop_of(Size image, int64_t index, uint64_t key) const {
  const auto [x, y, mirrored] = plan_for(image, transform_, key);
  return {index, static_cast<int16_t>(-x.offset), static_cast<int16_t>(-y.offset), mirrored};
}

// Even a small random crop keeps about as many pixels as it needs, and a resize has twice as many to filter.
int least_side(const Transform& transform) {
  if (transform.size == 0 || (transform.resize == 0 && transform.crop != Crop::RandomResized)) return 0;
  return std::max(3 * transform.size, 2 * transform.resize);
}

}  // namespace lockstep::data
