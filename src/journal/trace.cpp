#include "journal/trace.h"

#include <fmt/format.h>

#include "lockstep/agreement.h"
#include "support/atomic_file.h"

namespace lockstep::journal {
namespace {

std::string events_of(int rank, const Timeline& timeline, Timeline::Clock::time_point origin) {
  const auto microseconds = [](std::chrono::duration<double, std::micro> time) { return time.count(); };
  std::string text =
      fmt::format(R"({}{{"ph":"M","name":"process_name","pid":{},"args":{{"name":"rank {}"}}}})",
                  rank == 0 ? "{\"traceEvents\":[\n" : ",\n", rank + 1, rank);
  for (const auto& [name, activity, start, end] : timeline.events()) {
    fmt::format_to(std::back_inserter(text),
                   ",\n"
                   R"({{"ph":"X","name":"{0}","cat":"{1}","pid":{2},"tid":{2},"ts":{3:.3f},"dur":{4:.3f}}})",
                   name, kActivityNames[static_cast<size_t>(activity)], rank + 1,
                   microseconds(start - origin), microseconds(end - start));
  }
  return text;
}

// Rank 0 gets the text of `rank`.
std::string text_from(const Group& group, int rank, std::string own) {
  if (rank == 0) return own;
  int64_t length = std::ssize(own);
  group.broadcast(at::from_blob(&length, {}, at::kLong), rank);
  if (group.rank() == 0) own.resize(length);
  const at::Tensor bytes = at::from_blob(own.data(), {std::ssize(own)}, at::kByte);
  if (group.rank() == rank) group.send(bytes, 0);
  if (group.rank() == 0) group.recv(bytes, rank);
  return own;
}

}  // namespace

void write_trace(const Group& group, const Timeline& timeline, Timeline::Clock::time_point origin,
                 const std::filesystem::path& path) {
  const Group apart = group.split(0);  // from the program's own messages
  std::optional<AtomicFile> file;
  for (int rank = 0; rank < group.size(); ++rank) {
    const std::string text =
        text_from(apart, rank, rank == group.rank() ? events_of(rank, timeline, origin) : "");
    fail_together(group, [&] {
      if (group.rank() != 0) return;
      if (rank == 0) file.emplace(path);
      file->write(text);
      if (rank + 1 < group.size()) return;
      file->write("\n]}\n");
      file->commit();
    });
  }
}

}  // namespace lockstep::journal
