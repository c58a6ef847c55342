#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::cli {

/// The command line of `lockstep run`, read as torchrun reads it: hyphens or underscores, unique
/// abbreviations, defaults in PET_* variables, and nothing after the program's name.
class RunFlags {
 public:
  /// `argv[0]` is skipped. Throws an InputError for a flag that is unknown or cannot be honoured.
  RunFlags(int argc, char** argv);

  /// `name` has hyphens, and no leading ones.
  std::optional<std::string> get(const std::string& name) const;
  bool is_on(const std::string& name) const;
  /// The program and its arguments.
  const std::vector<std::string>& rest() const { return rest_; }

  static std::string help();

 private:
  std::map<std::string, std::string> given_;
  std::vector<std::string> rest_;
};

}  // namespace lockstep::cli
