// A CIFAR file is a row of records: a label, and 32 x 32 pixels in a plane for each colour. CIFAR-100 puts a
// coarser label first. The files are read from a folder, or straight from the archive that they come in.

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <map>
#include <sstream>

#include "data/formats.h"
#include "data/pixels.h"

namespace lockstep::data {
namespace {

namespace fs = std::filesystem;
using Files = std::map<std::string, at::Tensor>;

constexpr int64_t kImageBytes = kRgb * kCifarSide * kCifarSide;

struct Variant {
  std::vector<std::string> train;
  std::string valid, names;
  int64_t label_bytes, classes;

  bool has(const std::string& name) const {
    return name == valid || name == names || std::ranges::count(train, name) > 0;
  }
};

const Variant kCifar10 = {
    {"data_batch_1.bin", "data_batch_2.bin", "data_batch_3.bin", "data_batch_4.bin", "data_batch_5.bin"},
    "test_batch.bin",
    "batches.meta.txt",
    1,
    10};
const Variant kCifar100 = {{"train.bin"}, "test.bin", "fine_label_names.txt", 2, 100};

at::Tensor read_bytes(PackedFile& file, uint64_t count) {
  if (count > file.capacity())
    file.refuse(fmt::format("is too short for the {} bytes that a header in it claims", count));
  at::Tensor bytes = at::empty({static_cast<int64_t>(count)}, at::kByte);
  file.fill(bytes.data_ptr(), count);
  return bytes;
}

// A tar file is blocks of 512 bytes. Each member has one as its header, and one of zeros ends the archive.
Files read_archive(const fs::path& path) {
  constexpr size_t kBlock = 512, kNameBytes = 100, kSizeAt = 124, kSizeBytes = 12;
  PackedFile archive(path);
  Files files;
  std::array<char, kBlock> block{};
  for (archive.fill(block.data(), kBlock); block[0] != 0; archive.fill(block.data(), kBlock)) {
    const fs::path name = std::string(block.data(), strnlen(block.data(), kNameBytes));
    const uint64_t size = std::strtoull(std::string(&block[kSizeAt], kSizeBytes).c_str(), nullptr, 8);
    files[name.filename()] = read_bytes(archive, size);
    archive.fill(block.data(), -size % kBlock);
  }
  while (archive.take(block.data(), kBlock) > 0) continue;  // gzip's checksum comes last
  return files;
}

Files read_folder(const fs::path& folder) {
  Files files;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (!kCifar10.has(name) && !kCifar100.has(name)) continue;
    PackedFile file(entry.path());
    files[name] = read_bytes(file, entry.file_size());
  }
  return files;
}

StoredSplit read_split(const fs::path& place, const Files& files, const std::vector<std::string>& names,
                       const Variant& variant, int64_t classes) {
  std::vector<at::Tensor> pixels, labels;
  for (const std::string& name : names) {
    if (!files.contains(name)) throw InputError(fmt::format("{} has no {}", place.string(), name));
    const int64_t bytes = files.at(name).numel(), record = variant.label_bytes + kImageBytes;
    if (bytes == 0 || bytes % record != 0) {
      throw InputError(fmt::format("{} is truncated: its {} bytes are not a whole number of records of {}",
                                   (place / name).string(), bytes, record));
    }
    const at::Tensor records = files.at(name).view({-1, record});
    labels.push_back(records.select(1, variant.label_bytes - 1));
    check_labels(labels.back(), classes, place / name);
    pixels.push_back(
        records.slice(1, variant.label_bytes).view({-1, kRgb, kCifarSide, kCifarSide}).permute({0, 2, 3, 1}));
  }
  return {at::cat(pixels).contiguous(), at::cat(labels)};
}

std::string read_names(const fs::path& place, const Files& files, const Variant& variant) {
  if (!files.contains(variant.names)) return "";
  const at::Tensor& bytes = files.at(variant.names);
  std::istringstream words(std::string(static_cast<const char*>(bytes.const_data_ptr()), bytes.numel()));
  std::string names;
  for (std::string word; words >> word;) names += word + '\n';
  if (std::ranges::count(names, '\n') != variant.classes)
    throw InputError(
        fmt::format("{} does not list {} names", (place / variant.names).string(), variant.classes));
  return names;
}

}  // namespace

std::optional<fs::path> find_cifar(const fs::path& folder) {
  std::error_code unreadable;
  for (const auto& [variant, unpacked, archive] :
       {std::tuple(&kCifar10, "cifar-10-batches-bin", "cifar-10-binary.tar.gz"),
        std::tuple(&kCifar100, "cifar-100-binary", "cifar-100-binary.tar.gz")}) {
    for (const fs::path& place : {folder, folder / unpacked}) {
      if (fs::exists(place / variant->train[0], unreadable) || fs::exists(place / variant->valid, unreadable))
        return place;
    }
    if (fs::exists(folder / archive, unreadable)) return folder / archive;
  }
  for (const char* pickled : {"data_batch_1", "cifar-10-batches-py", "cifar-100-python"}) {
    if (fs::exists(folder / pickled, unreadable))
      throw InputError(
          fmt::format("{} holds CIFAR's Python version: Lockstep reads the binary version", folder.string()));
  }
  return std::nullopt;
}

Stored read_cifar(const fs::path& place, std::optional<int64_t> classes) {
  const Files files = fs::is_directory(place) ? read_folder(place) : read_archive(place);
  const Variant& variant =
      files.contains(kCifar100.train[0]) || files.contains(kCifar100.valid) ? kCifar100 : kCifar10;
  const int64_t limit = std::min(variant.classes, classes.value_or(variant.classes));
  return {read_split(place, files, variant.train, variant, limit),
          read_split(place, files, {variant.valid}, variant, limit), read_names(place, files, variant)};
}

}  // namespace lockstep::data
