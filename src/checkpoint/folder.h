#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <vector>

#include "lockstep/error.h"
#include "support/descriptor.h"

namespace lockstep::checkpoint {

/// A checkpoint's files are not those that were written.
struct Damage : Error {
  using Error::Error;
};

struct Entry {
  int64_t step = 0;
  /// Counts the saves of one step, from 1.
  int64_t repeat = 1;
  std::filesystem::path path;
};

/// The finished checkpoints in a folder, which need not exist, latest first.
std::vector<Entry> list_checkpoints(const std::filesystem::path& folder);

/// Checks the manifest and all files that it lists. Throws a Damage, or an InputError for a later version.
nlohmann::json verified_manifest(const std::filesystem::path& checkpoint);

/// Renames a damaged checkpoint so that it is never listed or pruned, and returns the new name.
std::filesystem::path set_aside(const std::filesystem::path& checkpoint);

/// The only writer of a folder of checkpoints, until it is destroyed or its process dies.
class Folder {
 public:
  explicit Folder(std::filesystem::path path);

  /// An empty, hidden folder for the files of the next checkpoint.
  std::filesystem::path begin() const;
  /// Adds the manifest to those files, and makes them a checkpoint.
  void commit(int64_t step, nlohmann::json manifest) const;
  void prune(int keep) const;
  /// Removes what an unfinished save has left.
  void clear_debris() const;

 private:
  std::filesystem::path path_;
  Descriptor lock_;
};

}  // namespace lockstep::checkpoint
