#pragma once

#include <string>
#include <vector>

namespace lockstep::launch {

enum class ProgramKind { Guess, Script, Module, Executable };

/// The command line that runs `program`, starting with a path to execute. Throws an InputError if the program
/// is missing or cannot be run. `default_python` is for when no Python environment is active.
std::vector<std::string> command_for(const std::string& program, ProgramKind kind,
                                     const std::string& default_python);

}  // namespace lockstep::launch
