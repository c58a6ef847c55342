#pragma once

#include <filesystem>
#include <string>

namespace lockstep::data {

/// Makes `path` hold what is at `url`, if that has the `digest` that download() describes.
void transfer(const std::string& url, const std::filesystem::path& path, const std::string& digest);

}  // namespace lockstep::data
