#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "cli/commands.h"
#include "lockstep/error.h"
#include "lockstep/version.h"
#include "support/descriptor.h"

namespace {

using namespace lockstep;

constexpr int kUsageError = 2;

int run_with_libtorch(int, char** argv) {
  const auto prefix = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  const auto program = prefix / "libexec" / "lockstep-torch";
  execv(program.c_str(), argv);
  throw_system_error("run " + program.string());
}

struct Command {
  std::string_view name;
  std::string_view summary;
  int (*main)(int argc, char** argv);
};

constexpr Command kCommands[] = {
    {"train", "Train a built-in model on several ranks", run_with_libtorch},
    {"eval", "Score saved weights on validation data", run_with_libtorch},
    {"predict", "Classify image files", run_with_libtorch},
    {"bench", "Time training steps or collectives", run_with_libtorch},
    {"run", "Start a program's ranks, on one host or many, as torchrun does", cli::run},
    {"info", "Describe this host, and the job that it is in", cli::info},
    {"report", "Write one HTML page about a run", cli::report},
};

void print_help(std::FILE* out) {
  fmt::print(out, "Distributed training for PyTorch models.\n\nUsage: lockstep COMMAND [ARGUMENTS...]\n\n");
  for (const Command& command : kCommands) fmt::print(out, "  {:<9}{}\n", command.name, command.summary);
  fmt::print(out,
             "\n`lockstep COMMAND --help` describes one, and `lockstep --version` prints the version.\n");
}

int dispatch(int argc, char** argv) {
  if (argc < 2) {
    print_help(stderr);
    return kUsageError;
  }
  const std::string_view word = argv[1];
  if (word == "--help" || word == "-h" || word == "help") {
    print_help(stdout);
    return 0;
  }
  if (word == "--version") {
    fmt::print("lockstep {}\n", LOCKSTEP_VERSION);
    return 0;
  }
  const auto* command = std::ranges::find(kCommands, word, &Command::name);
  if (command == std::end(kCommands))
    throw InputError(fmt::format("'{}' is not a command: see `lockstep --help`", word));
  return command->main(argc, argv);
}

}  // namespace

int lockstep::cli::print_error(const std::exception& error) {
  std::fprintf(stderr, "lockstep: %s\n", error.what());
  return dynamic_cast<const InputError*>(&error) != nullptr ? kUsageError : 1;
}

int main(int argc, char** argv) {
  try {
    return dispatch(argc, argv);
  } catch (const std::exception& error) {
    return cli::print_error(error);
  }
}
