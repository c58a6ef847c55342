#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>

namespace lockstep::cli {

inline constexpr const char* kLastWeights = "model.safetensors";
inline constexpr const char* kBestWeights = "best.safetensors";
inline constexpr const char* kMetrics = "metrics.jsonl";

/// The folder of one run's output, which no other run can take while this object or a forked copy lives.
class RunFolder {
 public:
  /// Refuses a folder that holds an earlier run's output. For an empty `path`, makes runs/MODEL-N.
  RunFolder(std::filesystem::path path, const std::string& model);

  const std::filesystem::path& path() const { return path_; }
  void append_metrics(const std::string& line) const;

 private:
  std::filesystem::path path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> metrics_;
};

}  // namespace lockstep::cli
