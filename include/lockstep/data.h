#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/group.h"
#include "lockstep/transform.h"

namespace lockstep::data {

struct Batch {
  at::Tensor inputs, targets;
};

/// Joins single samples along a new first dimension.
Batch stack(const std::vector<Batch>& samples);

/// Numbered samples, fetched a batch at a time. A cheap handle.
class Dataset {
 public:
  /// Builds the batch of these samples, of which there may be none.
  using Gather = std::function<Batch(at::IntArrayRef indices)>;
  /// The same, where whatever is random about sample i of the batch must follow from `key + i` alone.
  using KeyedGather = std::function<Batch(at::IntArrayRef indices, uint64_t key)>;

  /// No samples.
  Dataset() : Dataset(0, [](at::IntArrayRef, uint64_t) { return Batch(); }) {}
  Dataset(int64_t size, Gather gather);
  Dataset(int64_t size, KeyedGather gather) : size_(size), gather_(std::move(gather)) {}
  /// Tensors whose first dimension numbers the samples.
  Dataset(const at::Tensor& inputs, const at::Tensor& targets);

  /// Bytes shaped [samples, channels, height, width]. Batches are normalised float32, channels-last.
  static Dataset images(const at::Tensor& pixels, const at::Tensor& targets,
                        const Normalization& normalization = {}, const Transform& transform = {});
  /// The same for JPEG and PNG files, which are decoded for each batch.
  static Dataset image_files(std::vector<std::string> paths, const at::Tensor& targets,
                             const Normalization& normalization = {}, const Transform& transform = {});

  /// A torch::data data set of Example<>, mapped through Stack<> or not.
  template <class Source>
  static Dataset from_torch(Source source) {
    const auto shared = std::make_shared<Source>(std::move(source));
    return from_examples(shared->size(), [shared](const std::vector<size_t>& indices) {
      const auto examples = shared->get_batch(indices);
      if constexpr (requires { examples.target; }) {
        return Batch{examples.data, examples.target};
      } else {
        std::vector<Batch> samples;
        samples.reserve(examples.size());
        for (const auto& example : examples) samples.push_back({example.data, example.target});
        return stack(samples);
      }
    });
  }

  int64_t size() const { return size_; }
  /// Throws an InputError for an index out of range.
  Batch batch(at::IntArrayRef indices, uint64_t key = 0) const { return deliver(fetch(indices, key)); }
  /// The two halves of batch(): that which any thread may do, and any copy to a GPU, on the current stream.
  Batch fetch(at::IntArrayRef indices, uint64_t key) const;
  Batch deliver(const Batch& fetched) const;

  /// The same samples, with batches on `device`. Tensors and images that fit a GPU are moved there whole.
  Dataset to(at::Device device) const;
  /// Makes a copy of a data set that lies on a GPU, or gives nothing.
  using Move = std::function<std::optional<Dataset>(at::Device)>;
  /// The same samples, for which to() first tries `move`.
  Dataset with_move(Move move) const;

  /// The same samples, for a loader to fetch early, on several threads at once.
  Dataset with_prefetch() const;
  bool prefetch() const { return prefetch_; }

 private:
  static Dataset from_examples(std::optional<size_t> size,
                               const std::function<Batch(const std::vector<size_t>&)>& fetch);

  Batch gather(at::IntArrayRef indices, uint64_t key) const;

  int64_t size_;
  KeyedGather gather_;
  Move move_;
  std::optional<at::Device> device_;
  bool prefetch_ = false;
};

/// What a model was trained on, from that data set's Splits.
struct TrainedOn {
  std::vector<std::string> class_names;
  std::string fingerprint;
};

struct OpenOptions {
  Normalization normalization;
  /// Labels from this number up are refused. By default, one more than the highest label.
  std::optional<int64_t> classes;
  Transform train, valid;
  /// Image files that decode to more are streamed. By default, a quarter of the memory that may be used.
  std::optional<int64_t> cache_bytes;
  /// Makes the call collective: a host's ranks share the decoding and one copy, and hosts must hold the same.
  Group group;
  /// Opens the validation split alone, with this model's labels. A folder with no such split is taken whole,
  /// unless it is the one trained on.
  std::optional<TrainedOn> trained_on;
};

struct Splits {
  Dataset train, valid;
  int64_t classes = 0;
  /// Of one validation input. For images: channels, height and width.
  std::vector<int64_t> shape;
  /// By label. Empty if the data names none.
  std::vector<std::string> class_names;
  /// Short, and equal wherever a copy of the same data set lies.
  std::string fingerprint;
  /// What the user should be told, such as that samples were held out for validation.
  std::vector<std::string> notes;
};

/// Reads labelled images: MNIST's format, CIFAR's binary one, or a folder of JPEG and PNG files a class.
Splits open(const std::filesystem::path& folder, const OpenOptions& options = {});

/// The channels, height and width of a typical image there, for choosing transforms. It reads a few headers.
std::vector<int64_t> image_shape(const std::filesystem::path& folder);

/// Cuts a file into runs of `context` bytes, whose targets are the bytes that follow each. The last tenth is
/// the validation split. The file is read as batches need it.
Splits open_text(const std::filesystem::path& file, int64_t context);

}  // namespace lockstep::data
