#pragma once

#include <istream>
#include <map>
#include <string>
#include <vector>

#include "support/timeline.h"

/// journal.jsonl, which has a line for each Start and each Entry.
namespace lockstep::journal {

inline constexpr const char* kHistoryFile = "journal.jsonl";
inline constexpr const char* kLoss = "loss";
inline constexpr const char* kSpeed = "samples_per_second";

struct Start {
  /// In seconds since 1970.
  double time = 0;
  int64_t step = 0;
  /// By rank.
  std::vector<std::string> hosts;
};

struct Entry {
  double time = 0;
  int64_t step = 0;
  std::map<std::string, double> figures;
  /// By rank, since the line before.
  std::vector<Timeline::Seconds> seconds;
};

std::string line_of(const Start& start);
std::string line_of(const Entry& entry);

struct History {
  struct Attempt {
    Start start;
    /// How far it is known to have come.
    int64_t last_step = 0;
    double last_time = 0;
  };

  std::vector<Attempt> attempts;
  /// Without those of steps that were taken again.
  std::vector<Entry> entries;
};

/// Passes over lines that it cannot read, such as one that a kill has cut short.
History read_history(std::istream& lines);

}  // namespace lockstep::journal
