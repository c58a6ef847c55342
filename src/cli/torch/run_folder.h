#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>

namespace lockstep::cli {

inline constexpr const char* kLastWeights = "model.safetensors";
inline constexpr const char* kBestWeights = "best.safetensors";
inline constexpr const char* kMetrics = "metrics.jsonl";
inline constexpr const char* kCheckpoints = "checkpoints";

/// The folder of one run's output, which no other run can take while this object or a forked copy lives.
class RunFolder {
 public:
  /// Refuses a folder that holds an earlier run's output, unless `resume` is set and it has a checkpoint. For
  /// an empty `path`, takes runs/MODEL-N: a new one, or the last to resume.
  RunFolder(std::filesystem::path path, const std::string& model, bool resume);

  const std::filesystem::path& path() const { return path_; }
  /// Returns once the line is on disk.
  void append_metrics(const std::string& line) const;
  /// Drops the lines of `epoch` and later ones, and a line that a kill has cut short.
  void keep_metrics_before(int64_t epoch) const;

 private:
  std::filesystem::path path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> metrics_;
};

}  // namespace lockstep::cli
