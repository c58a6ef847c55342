#pragma once

#include "journal/history.h"

namespace lockstep::journal {

/// One HTML page, which needs no other file and has no script. The history has at least one attempt.
std::string report(const std::string& title, const History& history);

}  // namespace lockstep::journal
