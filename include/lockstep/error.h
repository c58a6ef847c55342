#pragma once

#include <stdexcept>

namespace lockstep {

/// The base of every error that Lockstep throws. The message says what happened, to whom, and what to do.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// An argument, option or file is unusable. Nothing was changed, and the caller may go on.
struct InputError : Error {
  using Error::Error;
};

/// A group has failed: its ranks disagreed, or one died or was late. Every later call on it fails alike.
struct CommError : Error {
  using Error::Error;
};

}  // namespace lockstep
