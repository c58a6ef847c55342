#pragma once

#include <filesystem>
#include <string_view>

#include "support/descriptor.h"

namespace lockstep {

/// A file that takes the place of `path` whole or not at all. Until then it has a hidden name beside it.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::string_view bytes);
  /// Returns once the content and the name are on disk.
  void commit();

 private:
  std::filesystem::path path_, partial_;
  std::string action_;
  Descriptor file_;
};

/// Returns once the names in a folder are on disk.
void sync_folder(const std::filesystem::path& path);

}  // namespace lockstep
