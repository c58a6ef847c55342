#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "lockstep/group.h"

namespace lockstep {

struct JournalOptions {
  /// The steps behind a run that resumes. What the folder holds of later steps is no longer shown.
  int64_t step = 0;
  /// Whether finish() writes trace.json, a timeline of each rank's first 200,000 spans, for Perfetto.
  bool trace = false;
};

/// Records a run for TensorBoard and `lockstep report`: its loss and speed, and where each rank's time goes
/// on the thread that makes this. Rank 0 writes the files. Every call is collective.
class Journal {
 public:
  Journal(const Group& group, const std::filesystem::path& folder, const JournalOptions& options = {});
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  ~Journal();

  /// Counts a step, with this rank's mean loss over its samples. About once a second, this communicates and
  /// writes.
  void step(double loss, int64_t samples);
  /// Records rank 0's figures at the current step, such as {{"valid_accuracy", 0.97}}.
  void add(const std::map<std::string, double>& figures);
  /// Writes what is left.
  void finish();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep
