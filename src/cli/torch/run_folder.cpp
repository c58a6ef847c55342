#include "run_folder.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <fstream>
#include <vector>

#include "lockstep/error.h"
#include "lockstep/file_lock.h"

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

// The entries of a folder, if there is one, whose names start and end so.
std::vector<fs::path> entries_like(const fs::path& folder, std::string_view start,
                                   std::string_view end = "") {
  std::vector<fs::path> found;
  if (!fs::is_directory(folder)) return found;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(start) && name.ends_with(end)) found.push_back(entry.path());
  }
  return found;
}

// The whole number that follows `start` in `text`, or 0.
int number_after(std::string_view start, std::string_view text) {
  int number = 0;
  if (text.starts_with(start)) std::from_chars(text.data() + start.size(), text.data() + text.size(), number);
  return number;
}

fs::path default_folder(const std::string& model, bool resume) {
  const auto numbered = [&](int64_t number) {
    return fs::path("runs") / fmt::format("{}-{}", model, number);
  };
  int64_t last = 0;
  for (const fs::path& path : entries_like("runs", model + '-')) {
    const int number = number_after(model + '-', path.filename().string());
    if (path == numbered(number)) last = std::max<int64_t>(last, number);
  }
  if (resume && last > 0) return numbered(last);
  while (!make_folder(numbered(++last))) continue;
  return numbered(last);
}

}  // namespace

RunFolder::RunFolder(fs::path path, const std::string& model, bool resume)
    : path_(path.empty() ? default_folder(model, resume) : std::move(path)), metrics_(nullptr, std::fclose) {
  make_folder(path_);
  const auto refuse_earlier_run = [&] {
    const auto saved = entries_like(path_ / kCheckpoints, "step-");
    if (resume && std::ranges::any_of(saved, [](const fs::path& each) { return !each.has_extension(); }))
      return;
    // A run that ended before its first checkpoint leaves only an empty file of metrics.
    if (!saved.empty() || fs::exists(path_ / kLastWeights) || fs::exists(path_ / kBestWeights) ||
        (fs::exists(path_ / kMetrics) && !fs::is_empty(path_ / kMetrics))) {
      throw InputError(fmt::format("{} holds an earlier run{}: {}choose another --out, or remove it",
                                   path_.string(), resume ? " with no checkpoint" : "",
                                   resume || saved.empty() ? "" : "add --resume, "));
    }
  };
  refuse_earlier_run();
  metrics_.reset(std::fopen((path_ / kMetrics).c_str(), "ae"));
  if (!metrics_)
    throw InputError(fmt::format("cannot write to {}: {}", path_.string(), std::strerror(errno)));
  if (!lock_file(fileno(metrics_.get())))
    throw InputError(fmt::format("another run is writing to {}: choose another --out", path_.string()));
  refuse_earlier_run();  // one may have ended just before the lock was taken
  for (const char* name : {kLastWeights, kBestWeights}) {
    for (const fs::path& debris : entries_like(path_, fmt::format(".{}.", name), ".partial"))
      fs::remove(debris);
  }
}

void RunFolder::append_metrics(const std::string& line) const {
  if (std::fputs((line + '\n').c_str(), metrics_.get()) < 0 || std::fflush(metrics_.get()) != 0 ||
      fsync(fileno(metrics_.get())) != 0) {
    throw Error(fmt::format("cannot write {}: {}", (path_ / kMetrics).string(), std::strerror(errno)));
  }
}

void RunFolder::keep_metrics_before(int64_t epoch) const {
  std::ifstream file(path_ / kMetrics);
  uintmax_t kept = 0;
  for (std::string line; std::getline(file, line) && !file.eof(); kept += line.size() + 1) {
    if (number_after(R"({"epoch":)", line) >= epoch) break;
  }
  fs::resize_file(path_ / kMetrics, kept);
}

}  // namespace lockstep::cli
