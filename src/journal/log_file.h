#pragma once

#include <filesystem>
#include <string>

#include "support/descriptor.h"

namespace lockstep::journal {

/// A file that only grows, and that others may read meanwhile.
class LogFile {
 public:
  /// Makes the file and its folder if need be.
  explicit LogFile(const std::filesystem::path& path);

  void append(std::string_view bytes) const;

 private:
  std::string action_;
  Descriptor file_;
};

}  // namespace lockstep::journal
