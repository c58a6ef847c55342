#pragma once

#include <zlib.h>

#include <filesystem>
#include <optional>

#include "data/host.h"
#include "lockstep/data.h"

namespace lockstep::data {

/// A file, gzipped or not. Its errors are InputErrors that name it.
class PackedFile {
 public:
  explicit PackedFile(std::filesystem::path path);

  /// The most bytes that a file of its size can give.
  double capacity() const;
  /// Returns how many it got.
  size_t take(void* to, size_t bytes);
  void fill(void* to, size_t bytes);
  [[noreturn]] void refuse(std::string_view why) const;

 private:
  std::filesystem::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

/// Bytes: pixels shaped [samples, height, width, channels], and a label each.
struct StoredSplit {
  at::Tensor pixels, labels;
};

/// A data set that comes as a few files of equal images.
struct Stored {
  StoredSplit train, valid;
  /// One a line.
  std::string class_names;
};

/// Throws an InputError, which blames `source`, for a label of `classes` or more.
void check_labels(const at::Tensor& labels, std::optional<int64_t> classes, const std::string& source);

// Each find_ function returns what its read_ function takes, if the folder holds that format.

std::optional<std::filesystem::path> find_idx(const std::filesystem::path& folder);
std::vector<int64_t> idx_shape(const std::filesystem::path& place);
Stored read_idx(const std::filesystem::path& place, std::optional<int64_t> classes);

inline constexpr int64_t kCifarSide = 32;
std::optional<std::filesystem::path> find_cifar(const std::filesystem::path& folder);
Stored read_cifar(const std::filesystem::path& place, std::optional<int64_t> classes);

/// All of the Splits but the shape.
Splits open_image_folder(const std::filesystem::path& folder, const OpenOptions& options, Host& host);

}  // namespace lockstep::data
