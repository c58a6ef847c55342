#include "journal/report.h"

#include <fmt/format.h>

#include <fstream>

#include "cli/commands.h"
#include "lockstep/error.h"
#include "support/atomic_file.h"

namespace lockstep::cli {

constexpr auto kHelp =
    R"(Write DIR/report.html, one page about a run: its curves, each rank's time, and its restarts.

Usage: lockstep report DIR

DIR is the --out of `lockstep train`, or the folder of a Journal. The run may still be going on.
)";

int report(int argc, char** argv) {
  if (argc != 3) throw InputError("report takes one folder: see `lockstep report --help`");
  const std::filesystem::path folder = argv[2];
  if (folder == "--help" || folder == "-h") {
    fmt::print("{}", kHelp);
    return 0;
  }
  std::ifstream lines(folder / journal::kHistoryFile);
  const journal::History history = journal::read_history(lines);
  if (history.attempts.empty()) {
    throw InputError(
        fmt::format("{} has no {} that can be read: name the --out of `lockstep train`, or the "
                    "folder of a Journal",
                    folder.string(), journal::kHistoryFile));
  }
  AtomicFile page(folder / "report.html");
  page.write(journal::report(std::filesystem::canonical(folder).filename(), history));
  page.commit();
  fmt::print("{}\n", (folder / "report.html").string());
  return 0;
}

}  // namespace lockstep::cli
