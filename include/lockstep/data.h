#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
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

  /// The same, where whatever is random about sample i of the batch must follow from `key + i` alone.
  using KeyedGather = std::function<Batch(at::IntArrayRef indices, uint64_t key)>;

  Dataset(int64_t size, Gather gather);
  Dataset(int64_t size, KeyedGather gather) : size_(size), gather_(std::move(gather)) {}
  /// Tensors whose first dimension numbers the samples.
  Dataset(const at::Tensor& inputs, const at::Tensor& targets);
  /// Bytes shaped [samples, channels, height, width]. Batches are normalised float32, channels-last.
  static Dataset images(const at::Tensor& pixels, const at::Tensor& targets,
                        const Normalization& normalization = {});

  int64_t size() const { return size_; }
  /// Throws an InputError for an index out of range.
  Batch batch(at::IntArrayRef indices, uint64_t key = 0) const;

  /// The same samples, for a loader to fetch early, on several threads at once.
  Dataset with_prefetch() const;
  bool prefetch() const { return prefetch_; }

 private:
  int64_t size_;
  KeyedGather gather_;
  bool prefetch_ = false;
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
  /// By label. Empty if the data names none.
  std::vector<std::string> class_names;
  /// Short, and equal wherever a copy of the same data set lies.
  std::string fingerprint;
  /// What the user should be told, such as that samples were held out for validation.
  std::vector<std::string> notes;
};

/// Reads a data set in MNIST's format: four IDX files, gzipped or not, in `folder` or in torchvision's
/// NAME/raw below it. The t10k files are the validation split.
Splits open(const std::filesystem::path& folder, const OpenOptions& options = {});

}  // namespace lockstep::data
