#include "journal/log_file.h"

#include <fcntl.h>

namespace lockstep::journal {

LogFile::LogFile(const std::filesystem::path& path) : action_("write " + path.string()) {
  std::error_code told_by_open;
  std::filesystem::create_directories(path.parent_path(), told_by_open);
  file_ = Descriptor(checked(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666), action_));
}

void LogFile::append(std::string_view bytes) const {
  while (!bytes.empty())
    bytes.remove_prefix(checked(write(file_.get(), bytes.data(), bytes.size()), action_));
}

}  // namespace lockstep::journal
