#include "support/descriptor.h"

#include <cerrno>
#include <string>
#include <system_error>

#include "lockstep/error.h"

namespace lockstep {

void throw_system_error(std::string_view action) {
  const std::string reason = std::generic_category().message(errno);
  throw Error("cannot " + std::string(action) + ": " + reason);
}

}  // namespace lockstep
