#pragma once

#include <chrono>
#include <climits>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::cluster {

/// The parts of `text` between separators, without the white space around them. A blank text has none.
std::vector<std::string> split(std::string_view text, char separator);

/// Throws an InputError that names `what` unless `text` is a whole number from `low` to `high`.
int64_t parse_integer(std::string_view text, std::string_view what, int64_t low = 0, int64_t high = INT_MAX);

/// The same for a number of seconds, which may have a fraction.
std::chrono::milliseconds parse_seconds(std::string_view text, std::string_view what);

/// "30 s" or "0.5 s".
std::string seconds_text(std::chrono::milliseconds time);

}  // namespace lockstep::cluster
