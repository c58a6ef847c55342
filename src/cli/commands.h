#pragma once

#include "lockstep/error.h"

/// The subcommands that need no LibTorch. Each takes the whole command line, and returns the exit code.
namespace lockstep::cli {

inline constexpr int kUsageError = 2;

inline int exit_code_for(const std::exception& error) {
  return dynamic_cast<const InputError*>(&error) != nullptr ? kUsageError : 1;
}

}  // namespace lockstep::cli
