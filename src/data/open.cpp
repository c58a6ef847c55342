#include <ATen/ATen.h>
#include <fmt/format.h>

#include <sstream>

#include "data/formats.h"
#include "data/image_file.h"
#include "data/listing.h"
#include "lockstep/agreement.h"

namespace lockstep::data {
namespace {

namespace fs = std::filesystem;

// Deflate cannot shrink data further, so a header that claims more is refused before any allocation.
constexpr double kBestCompression = 1032;

Splits open_stored(const std::function<Stored()>& read, const OpenOptions& options, Host& host) {
  Stored stored;
  host.once([&] { stored = read(); });
  Splits splits;
  std::istringstream names(host.share(stored.class_names));
  for (std::string name; std::getline(names, name);) splits.class_names.push_back(name);
  splits.classes = options.classes.value_or(splits.class_names.size());
  uLong checksum = 0;
  const auto dataset = [&](StoredSplit& split, const Transform& transform) {
    for (at::Tensor* part : {&split.pixels, &split.labels}) {
      *part = host.share(*part);
      checksum = crc32_z(checksum, part->const_data_ptr<uint8_t>(), part->nbytes());
    }
    splits.classes = std::max(splits.classes, split.labels.max().item<int64_t>() + 1);
    return Dataset::images(split.pixels.permute({0, 3, 1, 2}), split.labels.to(at::kLong),
                           options.normalization, transform);
  };
  splits.train = dataset(stored.train, options.train);
  splits.valid = dataset(stored.valid, options.valid);
  splits.fingerprint = fmt::format("{:08x}", checksum);
  if (!options.trained_on) return splits;
  const auto& known = options.trained_on->class_names;
  if (!known.empty() && !splits.class_names.empty() && known != splits.class_names)
    throw InputError("the model was trained on other classes than this data set has");
  splits.train = {};
  return splits;
}

Splits open_any(const fs::path& folder, const OpenOptions& options, Host& host) {
  if (const auto place = find_idx(folder))
    return open_stored([&] { return read_idx(*place, options.classes); }, options, host);
  if (const auto place = find_cifar(folder))
    return open_stored([&] { return read_cifar(*place, options.classes); }, options, host);
  return open_image_folder(folder, options, host);
}

}  // namespace

PackedFile::PackedFile(fs::path path) : path_(std::move(path)), file_(gzopen(path_.c_str(), "rbe"), gzclose) {
  if (!file_) refuse(fmt::format("cannot be read: {}", std::strerror(errno)));
  gzbuffer(file_.get(), 1 << 17);
}

double PackedFile::capacity() const {
  return fs::file_size(path_) * (gzdirect(file_.get()) != 0 ? 1 : kBestCompression);
}

size_t PackedFile::take(void* to, size_t bytes) {
  const size_t got = gzfread(to, 1, bytes, file_.get());
  int status = Z_OK;
  gzerror(file_.get(), &status);
  if (status == Z_ERRNO) refuse(fmt::format("cannot be read: {}", std::strerror(errno)));
  if (status != Z_OK) refuse(status == Z_BUF_ERROR ? "is truncated" : "is corrupt: it does not decompress");
  return got;
}

void PackedFile::fill(void* to, size_t bytes) {
  if (take(to, bytes) != bytes) refuse("is truncated");
}

void PackedFile::refuse(std::string_view why) const {
  throw InputError(fmt::format("{} {}", path_.string(), why));
}

void check_labels(const at::Tensor& labels, std::optional<int64_t> classes, const std::string& source) {
  const auto highest = labels.max().item<int64_t>();
  if (!classes || highest < *classes) return;
  throw InputError(fmt::format("{} gives sample {} the label {}, but labels must be 0 to {}", source,
                               labels.argmax().item<int64_t>(), highest, *classes - 1));
}

Splits open(const fs::path& folder, const OpenOptions& options) {
  Host host(options.group);
  Splits splits = open_any(folder, options, host);
  require_same(options.group, "the data set", {"the fingerprint " + splits.fingerprint});
  splits.shape = splits.valid.batch({}).inputs.sizes().slice(1).vec();
  return splits;
}

std::vector<int64_t> image_shape(const fs::path& folder) {
  if (const auto place = find_idx(folder)) return idx_shape(*place);
  if (find_cifar(folder)) return {kRgb, kCifarSide, kCifarSide};
  std::vector<Size> sizes;
  for (const std::string& path : some_images(folder)) sizes.push_back(ImageFile(path, 0).size());
  if (sizes.empty()) {
    throw InputError(fmt::format(
        "the class folders in {} hold no JPEG or PNG image that can be read: convert other formats first",
        folder.string()));
  }
  std::ranges::stable_sort(sizes, {}, &Size::area);
  return {kRgb, sizes[sizes.size() / 2].height, sizes[sizes.size() / 2].width};
}

}  // namespace lockstep::data
