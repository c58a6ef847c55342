#pragma once

#include "journal/history.h"
#include "journal/log_file.h"

namespace lockstep::journal {

/// A new event file in a folder of TensorBoard's.
class EventFile {
 public:
  /// TensorBoard drops what earlier files hold of the steps after the start's.
  EventFile(const std::filesystem::path& folder, const Start& start);

  void add(const Entry& entry) const;

 private:
  LogFile file_;
};

}  // namespace lockstep::journal
