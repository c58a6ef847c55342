// An IDX file is two zero bytes, a type code, the number of dimensions, each size as a big-endian 32-bit
// number, and the values.

#include <ATen/ATen.h>
#include <arpa/inet.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <zlib.h>

#include "lockstep/data.h"

namespace lockstep::data {
namespace {

namespace fs = std::filesystem;

constexpr uint32_t kBytesMagic = 0x0800;
// Deflate cannot shrink data further, so a header that claims more is refused before any allocation.
constexpr double kBestCompression = 1032;

class IdxFile {
 public:
  explicit IdxFile(fs::path path) : path_(std::move(path)), file_(gzopen(path_.c_str(), "rbe"), gzclose) {
    if (!file_) refuse(fmt::format("cannot be read: {}", std::strerror(errno)));
    gzbuffer(file_.get(), 1 << 17);
  }

  at::Tensor read(uint32_t dimensions, std::string_view content) {
    if (number() != kBytesMagic + dimensions) refuse(fmt::format("is not an IDX file of {}", content));
    std::vector<int64_t> sizes;
    double bytes = 1;
    for (uint32_t i = 0; i < dimensions; ++i) bytes *= sizes.emplace_back(number());
    if (bytes == 0) refuse(fmt::format("holds no {}", content));
    if (bytes > fs::file_size(path_) * (gzdirect(file_.get()) != 0 ? 1 : kBestCompression)) {
      refuse(fmt::format("is truncated: it is too short for the {} bytes that its header claims",
                         fmt::join(sizes, " x ")));
    }
    at::Tensor values = at::empty(sizes, at::kByte);
    fill(values.data_ptr(), values.nbytes());
    if (char more = 0; take(&more, 1) != 0) refuse("is longer than its header says");
    return values;
  }

  [[noreturn]] void refuse(std::string_view why) const {
    throw InputError(fmt::format("{} {}", path_.string(), why));
  }

 private:
  size_t take(void* to, size_t bytes) {
    const size_t got = gzfread(to, 1, bytes, file_.get());
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (status == Z_ERRNO) refuse(fmt::format("cannot be read: {}", std::strerror(errno)));
    if (status != Z_OK) refuse(status == Z_BUF_ERROR ? "is truncated" : "is corrupt: it does not decompress");
    return got;
  }

  void fill(void* to, size_t bytes) {
    if (take(to, bytes) != bytes) refuse("is truncated");
  }

  uint32_t number() {
    uint32_t big_endian = 0;
    fill(&big_endian, sizeof big_endian);
    return ntohl(big_endian);
  }

  fs::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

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

fs::path locate(const fs::path& folder) {
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  if (error)
    throw InputError(fmt::format("cannot read the data folder {}: {}", folder.string(), error.message()));
  const auto has_images = [](const fs::path& place) {
    return find_file(place, "train-images", 3).has_value();
  };
  if (has_images(folder)) return folder;
  if (has_images(folder / "raw")) return folder / "raw";
  std::vector<std::string> found;
  for (const auto& entry : entries) {
    if (has_images(entry.path() / "raw")) found.push_back(entry.path());
  }
  std::ranges::sort(found);
  if (found.size() > 1) {
    throw InputError(
        fmt::format("{} holds several data sets: name one of {}", folder.string(), fmt::join(found, ", ")));
  }
  return found.empty() ? folder : fs::path(found[0]) / "raw";
}

struct Split {
  at::Tensor pixels, labels;
  int64_t classes;
};

Split read_split(const fs::path& folder, const std::string& name, std::optional<int64_t> classes) {
  const fs::path images_path = require_file(folder, name + "-images", 3);
  IdxFile labels_file(require_file(folder, name + "-labels", 1));
  const at::Tensor labels = labels_file.read(1, "labels").to(at::kLong);
  const at::Tensor pixels = IdxFile(images_path).read(3, "images").unsqueeze(1);
  if (labels.size(0) != pixels.size(0)) {
    labels_file.refuse(fmt::format("has {} labels, but {} has {} images", labels.size(0),
                                   images_path.string(), pixels.size(0)));
  }
  const auto highest = labels.max().item<int64_t>();
  if (classes && highest >= *classes) {
    labels_file.refuse(fmt::format("gives sample {} the label {}, but labels must be 0 to {}",
                                   labels.argmax().item<int64_t>(), highest, *classes - 1));
  }
  return {pixels, labels, classes.value_or(highest + 1)};
}

}  // namespace

Splits open(const fs::path& folder, const OpenOptions& options) {
  const fs::path place = locate(folder);
  const Split train = read_split(place, "train", options.classes);
  const Split valid = read_split(place, "t10k", options.classes);
  const auto shape = train.pixels.sizes().slice(1);
  if (shape != valid.pixels.sizes().slice(1)) {
    throw InputError(fmt::format("{} has training images of {} x {} pixels, but t10k images of {} x {}",
                                 place.string(), shape[1], shape[2], valid.pixels.size(2),
                                 valid.pixels.size(3)));
  }
  uLong checksum = 0;
  for (const at::Tensor& part : {train.pixels, train.labels, valid.pixels, valid.labels})
    checksum = crc32_z(checksum, static_cast<const Bytef*>(part.const_data_ptr()), part.nbytes());
  return {.train = Dataset::images(train.pixels, train.labels, options.normalization),
          .valid = Dataset::images(valid.pixels, valid.labels, options.normalization),
          .classes = std::max(train.classes, valid.classes),
          .shape = shape.vec(),
          .fingerprint = fmt::format("{:08x}", checksum)};
}

}  // namespace lockstep::data
