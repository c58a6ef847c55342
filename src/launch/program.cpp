#include "launch/program.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>

#include "cluster/environment.h"
#include "cluster/text.h"
#include "lockstep/error.h"

namespace lockstep::launch {
namespace {

namespace env = cluster::env;
namespace fs = std::filesystem;

constexpr auto kBinaryMark = "\177ELF";

bool is_there(const fs::path& path) { return access(path.c_str(), F_OK) == 0; }

bool is_executable(const fs::path& path) {
  return access(path.c_str(), X_OK) == 0 && !fs::is_directory(path);
}

/// Looks `name` up as a shell does.
std::optional<fs::path> find_command(const std::string& name) {
  if (name.find('/') != std::string::npos) return is_executable(name) ? std::optional(name) : std::nullopt;
  for (const fs::path folder : cluster::split(env::get(env::kPath).value_or(""), ':'))
    if (is_executable(folder / name)) return folder / name;
  return std::nullopt;
}

std::string find_python(const std::string& default_python) {
  if (const auto chosen = env::get(env::kPython)) {
    if (const auto path = find_command(*chosen)) return *path;
    throw InputError(std::string(env::kPython) + " is '" + *chosen + "', which is not a program");
  }
  auto on_path = find_command("python");
  if (!on_path) on_path = find_command("python3");
  if (on_path) {
    const auto prefix = on_path->parent_path().parent_path();
    if (is_there(prefix / "pyvenv.cfg") || is_there(prefix / "conda-meta")) return *on_path;
  }
  if (const auto prefix = env::get(env::kVirtualEnv); prefix && is_executable(*prefix + "/bin/python"))
    return *prefix + "/bin/python";
  if (is_executable(default_python)) return default_python;
  if (on_path) return *on_path;
  throw InputError(std::string("there is no Python to run: activate an environment, or set ") + env::kPython);
}

std::string first_line_of(const fs::path& path) {
  char start[256] = "";
  std::ifstream(path, std::ios::binary).get(start, sizeof start);
  return start;
}

/// Python also runs folders and zip files, and a script needs no suffix.
bool is_for_python(const fs::path& path) {
  if (path.extension() == ".py" || !fs::is_regular_file(path)) return true;
  const std::string line = first_line_of(path);
  if (line.starts_with("#!")) return line.find("python") != std::string::npos;
  return !line.starts_with(kBinaryMark) && path.extension() != ".sh";
}

/// Reports once what the kernel would refuse for each worker, and in words that blame the wrong file.
std::string runnable(const std::string& path) {
  const auto refuse = [&](const std::string& why) { throw InputError("cannot run '" + path + "': " + why); };
  if (!is_executable(path)) refuse("it is not executable (chmod +x makes it so)");
  const std::string line = first_line_of(path);
  if (line.starts_with(kBinaryMark) || access(path.c_str(), R_OK) != 0) return path;
  if (!line.starts_with("#!")) refuse("it is not a binary, and its first bytes are not #!");
  if (line.ends_with('\r')) refuse("it has Windows line ends (dos2unix removes them)");
  std::string interpreter;
  std::istringstream(line.substr(2)) >> interpreter;
  if (!is_executable(interpreter)) refuse("its interpreter '" + interpreter + "' is missing");
  return path;
}

}  // namespace

std::vector<std::string> command_for(const std::string& program, ProgramKind kind,
                                     const std::string& default_python) {
  if (kind == ProgramKind::Module) return {find_python(default_python), "-u", "-m", program};
  if (kind != ProgramKind::Script) {
    // A folder here, such as a checkout, must not hide a command of the same name.
    const bool is_file_here = is_there(program) && !fs::is_directory(program);
    const auto command = find_command(program);
    if (command && (kind == ProgramKind::Executable || !is_file_here)) return {runnable(*command)};
    if (is_file_here && (kind == ProgramKind::Executable || !is_for_python(program)))
      return {runnable(program)};
  }
  if (!is_there(program)) throw InputError("cannot run '" + program + "': there is no such file or command");
  if (fs::is_directory(program) && (kind == ProgramKind::Executable || !is_there(program + "/__main__.py")))
    throw InputError("cannot run '" + program + "': it is a folder");
  return {find_python(default_python), "-u", program};
}

}  // namespace lockstep::launch
