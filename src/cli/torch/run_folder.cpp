#include "run_folder.h"

#include <fmt/format.h>
#include <sys/file.h>

#include <cstring>

#include "lockstep/error.h"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;

// Whether the folder is new.
bool make_folder(const fs::path& path) {
  std::error_code error;
  const bool made = fs::create_directories(path, error);
  if (error) throw InputError(fmt::format("cannot make the folder {}: {}", path.string(), error.message()));
  return made;
}

fs::path new_folder(const std::string& model) {
  for (int number = 1;; ++number) {
    fs::path path = fs::path("runs") / fmt::format("{}-{}", model, number);
    if (!fs::exists(path) && make_folder(path)) return path;
  }
}

}  // namespace

RunFolder::RunFolder(fs::path path, const std::string& model)
    : path_(path.empty() ? new_folder(model) : std::move(path)), metrics_(nullptr, std::fclose) {
  make_folder(path_);
  const auto refuse_earlier_run = [&] {
    // A run that ended before its first epoch leaves only an empty file of metrics.
    if (fs::exists(path_ / kLastWeights) || fs::exists(path_ / kBestWeights) ||
        (fs::exists(path_ / kMetrics) && !fs::is_empty(path_ / kMetrics))) {
      throw InputError(
          fmt::format("{} holds an earlier run: choose another --out, or remove it", path_.string()));
    }
  };
  refuse_earlier_run();
  metrics_.reset(std::fopen((path_ / kMetrics).c_str(), "ae"));
  if (!metrics_)
    throw InputError(fmt::format("cannot write to {}: {}", path_.string(), std::strerror(errno)));
  if (flock(fileno(metrics_.get()), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw InputError(fmt::format("another run is writing to {}: choose another --out", path_.string()));
  }
  refuse_earlier_run();  // one may have ended just before the lock was taken
}

void RunFolder::append_metrics(const std::string& line) const {
  if (std::fputs((line + '\n').c_str(), metrics_.get()) < 0 || std::fflush(metrics_.get()) != 0) {
    throw Error(fmt::format("cannot write {}: {}", (path_ / kMetrics).string(), std::strerror(errno)));
  }
}

}  // namespace lockstep::cli
