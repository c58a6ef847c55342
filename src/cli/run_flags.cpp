#include "cli/run_flags.h"

#include <fmt/format.h>
#include <getopt.h>

#include <algorithm>
#include <deque>

#include "cluster/environment.h"
#include "cluster/text.h"
#include "lockstep/error.h"

namespace lockstep::cli {
namespace {

struct Flag {
  std::string_view name;
  /// What to call its value, or empty if it takes none.
  std::string_view value;
  /// Empty for a flag that is only there for torchrun's command lines.
  std::string_view help;
  char letter = 0;
};

constexpr Flag kFlags[] = {
    {"nproc-per-node", "N|auto|cpu|gpu", "Workers on this host (1)"},
    {"nnodes", "N|MIN:MAX", "Hosts in the job (1, or SLURM's number)"},
    {"max-restarts", "N", "Restarts of the whole job after failures (0)"},
    {"standalone", "", "One host, on a free port"},
    {"node-rank", "N", "This host's place, for static rendezvous (0)"},
    {"master-addr", "HOST", "Node 0, for static rendezvous (127.0.0.1)"},
    {"master-port", "PORT", "Its port (29500; on one host, a free one)"},
    {"local-addr", "HOST", "This host's address for its peers"},
    {"rdzv-backend", "static|c10d", "Fixed places, or hosts that come and go (static)"},
    {"rdzv-endpoint", "HOST[:PORT]", "Where the job's store is"},
    {"rdzv-id", "NAME", "The job's name (none)"},
    {"rdzv-conf", "KEY=VALUE,...", "Timeouts and heartbeats: see docs/clusters.md"},
    {"monitor-interval", "SECONDS", "How often to ask for news of other hosts (0.1)"},
    {"role", "NAME", "The workers' ROLE_NAME (default)"},
    {"module", "", "PROGRAM is a Python module", 'm'},
    {"no-python", "", "PROGRAM is executed as it is"},
    {"log-dir", "DIR", "Where log files go"},
    {"redirects", "STREAMS", "To files: 1 output, 2 errors, 3 both; or by rank, 0:1,1:3", 'r'},
    {"tee", "STREAMS", "To files, and to the console with a prefix", 't'},
    {"log-line-prefix-template", "TEXT", "That prefix ([${role_name}${local_rank}]:)"},
    {"local-ranks-filter", "RANKS", "Show only these local ranks' output"},
    {"numa-binding", "MODE", "Bind to a node, socket, core-complex or exclusive cores"},
    {"virtual-local-rank", "", "Show each worker one GPU, as local rank 0"},
    {"signals-to-handle", "SIGNALS", "Those that stop the job (SIGTERM,SIGINT,SIGHUP,SIGQUIT)"},
    {"shutdown-timeout", "SECONDS", "From telling workers to stop until killing them (30)"},
    {"help", "", "Print this", 'h'},
    {"run-path", ""},
    {"start-method", "METHOD"},
    {"exit-barrier-timeout", "SECONDS"},
    {"print-completion", "SHELL"},
    {"event-log-handler", "NAME"},
    {"logs-specs", "NAME"},
    {"duplicate-stdout-filters", "WORDS"},
    {"duplicate-stderr-filters", "WORDS"},
};

struct Refusal {
  const char* flag;
  std::string_view harmless_value;
  std::string_view reason;
};

constexpr Refusal kRefusals[] = {
    {"event-log-handler", "null", "it names a plug-in for torchrun's own Python process"},
    {"logs-specs", "default", "it names a plug-in for torchrun's own Python process"},
    {"print-completion", "", "there is no completion script"},
    {"duplicate-stdout-filters", "", "use --tee, and search the log files"},
    {"duplicate-stderr-filters", "", "use --tee, and search the log files"},
};

/// What getopt_long returns for the flag with this index.
int code_of(const Flag& flag) { return flag.letter != 0 ? flag.letter : 256 + int(&flag - kFlags); }

std::string with_underscores(std::string_view name) {
  std::string text(name);
  std::ranges::replace(text, '-', '_');
  return text;
}

}  // namespace

RunFlags::RunFlags(int argc, char** argv) {
  std::deque<std::string> spellings;
  std::vector<option> options;
  for (const Flag& flag : kFlags) {
    for (const auto& spelling : {std::string(flag.name), with_underscores(flag.name)}) {
      const int argument = flag.value.empty() ? no_argument : required_argument;
      options.push_back({spellings.emplace_back(spelling).c_str(), argument, nullptr, code_of(flag)});
    }
  }
  options.push_back({});

  opterr = 0;
  for (int at = 1, code = 0; (code = getopt_long(argc, argv, "+:hmr:t:", options.data(), nullptr)) != -1;
       at = optind) {
    if (code == ':') throw InputError(fmt::format("{} needs a value", argv[at]));
    const auto* flag = std::ranges::find(kFlags, code, code_of);
    if (flag == std::end(kFlags))
      throw InputError(
          fmt::format("{} is not one of the flags in `lockstep run --help`; a program's own flags "
                      "go after its name",
                      argv[at]));
    if (optarg != nullptr && optarg == argv[optind - 1] && std::string_view(optarg).starts_with("--"))
      throw InputError(fmt::format("{} needs a value", argv[at]));
    given_[std::string(flag->name)] = optarg != nullptr ? optarg : "1";
  }
  rest_.assign(argv + optind, argv + argc);

  for (const auto& [flag, harmless_value, reason] : kRefusals)
    if (const auto value = get(flag); value && *value != harmless_value)
      throw InputError(fmt::format("--{} is not supported: {}", flag, reason));
}

std::optional<std::string> RunFlags::get(const std::string& name) const {
  if (const auto found = given_.find(name); found != given_.end()) return found->second;
  std::string variable = cluster::env::kFlagPrefix + with_underscores(name);
  for (char& character : variable) character = char(std::toupper(character));
  return cluster::env::get(variable.c_str());
}

bool RunFlags::is_on(const std::string& name) const {
  return cluster::parse_integer(get(name).value_or("0"), "the PET_ variable for --" + name) != 0;
}

std::string RunFlags::help() {
  std::string text =
      "Start a program's ranks and watch over them, with torchrun's flags.\n\n"
      "Usage: lockstep run [FLAGS] PROGRAM [ARGUMENTS...]\n\n"
      "A Python script runs under the active Python, and an executable runs as it is.\n\n";
  for (const auto& [name, value, help, letter] : kFlags) {
    if (help.empty()) continue;
    const auto usage = fmt::format("{}--{} {}", letter != 0 ? fmt::format("-{}, ", letter) : "", name, value);
    text += fmt::format("  {:<33}{}\n", usage, help);
  }
  return text;
}

}  // namespace lockstep::cli
