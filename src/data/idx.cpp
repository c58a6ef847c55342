// An IDX file is two zero bytes, a type code, the number of dimensions, each size as a big-endian 32-bit
// number, and the values.

#include <ATen/ATen.h>
#include <arpa/inet.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "data/formats.h"

namespace lockstep::data {
namespace {

namespace fs = std::filesystem;

constexpr uint32_t kBytesMagic = 0x0800;

std::vector<int64_t> read_header(PackedFile& file, uint32_t dimensions, std::string_view content) {
  const auto number = [&] {
    uint32_t big_endian = 0;
    file.fill(&big_endian, sizeof big_endian);
    return ntohl(big_endian);
  };
  if (number() != kBytesMagic + dimensions) file.refuse(fmt::format("is not an IDX file of {}", content));
  std::vector<int64_t> sizes;
  double bytes = 1;
  for (uint32_t i = 0; i < dimensions; ++i) bytes *= sizes.emplace_back(number());
  if (bytes == 0) file.refuse(fmt::format("holds no {}", content));
  if (bytes > file.capacity()) {
    file.refuse(fmt::format("is truncated: it is too short for the {} bytes that its header claims",
                            fmt::join(sizes, " x ")));
  }
  return sizes;
}

at::Tensor read_values(const fs::path& path, uint32_t dimensions, std::string_view content) {
  PackedFile file(path);
  at::Tensor values = at::empty(read_header(file, dimensions, content), at::kByte);
  file.fill(values.data_ptr(), values.nbytes());
  if (char more = 0; file.take(&more, 1) != 0) file.refuse("is longer than its header says");
  return values;
}

// Some archivers unpack train-images-idx3-ubyte.gz as train-images.idx3-ubyte, the name inside it.
std::optional<fs::path> find_file(const fs::path& folder, std::string_view stem, int dimensions) {
  for (const char* suffix : {"", ".gz"}) {
    for (const char separator : {'-', '.'}) {
      fs::path path = folder / fmt::format("{}{}idx{}-ubyte{}", stem, separator, dimensions, suffix);
      if (std::error_code unreadable; fs::is_regular_file(path, unreadable)) return path;
    }
  }
  return std::nullopt;
}

fs::path require_file(const fs::path& folder, std::string_view stem, int dimensions) {
  if (auto path = find_file(folder, stem, dimensions)) return *path;
  throw InputError(
      fmt::format("{} has no {}-idx{}-ubyte, gzipped or not", folder.string(), stem, dimensions));
}

// Any one of the four files marks the format, so that a missing one is named.
bool has_idx(const fs::path& place) {
  if (std::error_code unreadable; !fs::is_directory(place, unreadable)) return false;
  return find_file(place, "train-images", 3) || find_file(place, "t10k-images", 3) ||
         find_file(place, "train-labels", 1) || find_file(place, "t10k-labels", 1);
}

StoredSplit read_split(const fs::path& folder, const std::string& name, std::optional<int64_t> classes) {
  const fs::path images_path = require_file(folder, name + "-images", 3);
  const fs::path labels_path = require_file(folder, name + "-labels", 1);
  const at::Tensor labels = read_values(labels_path, 1, "labels");
  const at::Tensor pixels = read_values(images_path, 3, "images").unsqueeze(3);
  if (labels.size(0) != pixels.size(0)) {
    throw InputError(fmt::format("{} has {} labels, but {} has {} images", labels_path.string(),
                                 labels.size(0), images_path.string(), pixels.size(0)));
  }
  check_labels(labels, classes, labels_path);
  return {pixels, labels};
}

}  // namespace

std::optional<fs::path> find_idx(const fs::path& folder) {
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  if (error)
    throw InputError(fmt::format("cannot read the data folder {}: {}", folder.string(), error.message()));
  if (has_idx(folder)) return folder;
  if (has_idx(folder / "raw")) return folder / "raw";
  std::vector<std::string> found;
  for (const auto& entry : entries) {
    if (entry.is_directory(error) && has_idx(entry.path() / "raw")) found.push_back(entry.path());
  }
  std::ranges::sort(found);
  if (found.size() > 1) {
    throw InputError(
        fmt::format("{} holds several data sets: name one of {}", folder.string(), fmt::join(found, ", ")));
  }
  if (found.empty()) return std::nullopt;
  return fs::path(found[0]) / "raw";
}

std::vector<int64_t> idx_shape(const fs::path& place) {
  PackedFile file(require_file(place, "train-images", 3));
  std::vector<int64_t> shape = read_header(file, 3, "images");
  shape[0] = 1;
  return shape;
}

Stored read_idx(const fs::path& place, std::optional<int64_t> classes) {
  Stored stored{read_split(place, "train", classes), read_split(place, "t10k", classes)};
  const auto train = stored.train.pixels.sizes().slice(1, 2), valid = stored.valid.pixels.sizes().slice(1, 2);
  if (train != valid) {
    throw InputError(fmt::format("{} has training images of {} pixels, but t10k images of {}", place.string(),
                                 fmt::join(train, " x "), fmt::join(valid, " x ")));
  }
  return stored;
}

}  // namespace lockstep::data
