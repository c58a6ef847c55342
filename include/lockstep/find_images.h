#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace lockstep::data {

struct FoundImages {
  std::vector<std::string> paths;
  /// What the user should be told, such as that images of another format were skipped.
  std::vector<std::string> notes;
};

/// The JPEG and PNG files in a folder and below it, in the order of their names, for Dataset::image_files.
/// Throws an InputError if there are none, or if some are damaged.
FoundImages find_images(const std::filesystem::path& folder);

}  // namespace lockstep::data
