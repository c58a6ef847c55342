#include "support/atomic_file.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <random>

namespace lockstep {

AtomicFile::AtomicFile(std::filesystem::path path)
    : path_(std::move(path)),
      partial_(path_.parent_path() /
               fmt::format(".{}.{:08x}.partial", path_.filename().string(), std::random_device()())),
      action_("write " + path_.string()),
      file_(checked(open(partial_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666), action_)) {}

AtomicFile::~AtomicFile() {
  if (file_) unlink(partial_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    bytes.remove_prefix(
        checked(TEMP_FAILURE_RETRY(::write(file_.get(), bytes.data(), bytes.size())), action_));
  }
}

void AtomicFile::commit() {
  checked(fsync(file_.get()), action_);
  checked(rename(partial_.c_str(), path_.c_str()), action_);
  file_ = {};
  sync_folder(std::filesystem::absolute(path_).parent_path());
}

void sync_folder(const std::filesystem::path& path) {
  const std::string action = "sync " + path.string();
  const Descriptor folder(checked(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), action));
  checked(fsync(folder.get()), action);
}

}  // namespace lockstep
