#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include "lockstep/error.h"

namespace lockstep::data {

struct Batch {
  at::Tensor inputs, targets;
};

/// A pixel becomes (value / 255 - mean) / std. Each list has one value, or one a channel.
struct Normalization {
  std::vector<double> mean = {0};
  std::vector<double> std = {1};
};

/// Numbered samples, fetched a batch at a time. A cheap handle.
class Dataset {
 public:
  /// Builds the batch of these samples, of which there may be none.
  using Gather = std::function<Batch(at::IntArrayRef indices)>;

  Dataset(int64_t size, Gather gather) : size_(size), gather_(std::move(gather)) {}
  /// Tensors whose first dimension numbers the samples.
  Dataset(const at::Tensor& inputs, const at::Tensor& targets);
  /// Bytes shaped [samples, channels, height, width]. Batches are normalised float32, channels-last.
  static Dataset images(const at::Tensor& pixels, const at::Tensor& targets,
                        const Normalization& normalization = {});

  int64_t size() const { return size_; }
  /// Throws an InputError for an index out of range.
  Batch batch(at::IntArrayRef indices) const;

 private:
  int64_t size_;
  Gather gather_;
};

struct OpenOptions {
  Normalization normalization;
  /// Labels from this number up are refused. By default, one more than the highest label.
  std::optional<int64_t> classes;
};

struct Splits {
  Dataset train, valid;
  int64_t classes = 0;
  /// Of one input: channels, height and width.
  std::vector<int64_t> shape;
};

/// Reads a data set in MNIST's format: four IDX files, gzipped or not, in `folder` or in torchvision's
/// NAME/raw below it. The t10k files are the validation split.
Splits open(const std::filesystem::path& folder, const OpenOptions& options = {});

}  // namespace lockstep::data
