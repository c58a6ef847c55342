#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "data/image_file.h"

namespace lockstep::data {

using Names = std::vector<std::string>;

/// What one folder holds, sorted, without the litter of operating systems and file servers.
struct Entries {
  explicit Entries(const std::filesystem::path& folder);

  Names folders, images;
  /// Images whose names say that they are neither JPEG nor PNG.
  Names unreadable;
};

/// Whether a folder has files, none of which is an image: annotations, say, or a run's output.
bool holds_other_things(const std::filesystem::path& folder);

/// Gives inspect() of each path.
using Inspector = std::function<std::vector<Inspection>(const Names& paths)>;

/// Collects the images below folders, and keeps account of those that cannot be used.
class ImageCollector {
 public:
  struct Image {
    std::string path;
    uint64_t bytes = 0;
  };

  explicit ImageCollector(Inspector inspector) : inspector_(std::move(inspector)) {}

  /// The JPEG and PNG files below each of these folders, in an order that depends only on their names.
  std::vector<std::vector<Image>> collect(const std::filesystem::path& parent, const Names& folders);
  /// Counts an image that lies outside the folders.
  void skip_loose(const std::filesystem::path& path) { loose_.add(path); }
  /// Notes on what was skipped. Throws an InputError that names the damaged images, if there were any.
  Names finish() const;

 private:
  struct Skipped {
    size_t count = 0;
    std::filesystem::path first;

    void add(const std::filesystem::path& path) {
      if (count++ == 0) first = path;
    }
  };

  void walk(const std::filesystem::path& folder, std::vector<std::filesystem::path> above, Names& paths);

  Inspector inspector_;
  Skipped loose_, unreadable_;
  Names damaged_;
};

}  // namespace lockstep::data
