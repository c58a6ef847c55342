#include "cluster/text.h"

#include <fmt/format.h>

#include <charconv>
#include <cmath>

#include "lockstep/error.h"

namespace lockstep::cluster {
namespace {

std::string_view trimmed(std::string_view text) {
  constexpr auto kSpace = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

template <class Number>
bool parse(std::string_view text, Number& number) {
  text = trimmed(text);
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end();
}

}  // namespace

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  if (trimmed(text).empty()) return parts;
  for (size_t start = 0; start <= text.size();) {
    const size_t end = std::min(text.find(separator, start), text.size());
    parts.emplace_back(trimmed(text.substr(start, end - start)));
    start = end + 1;
  }
  return parts;
}

int64_t parse_integer(std::string_view text, std::string_view what, int64_t low, int64_t high) {
  int64_t number = 0;
  if (parse(text, number) && number >= low && number <= high) return number;
  const bool open_ended = high >= INT_MAX && number <= high;
  const auto range = open_ended ? fmt::format("{} or more", low) : fmt::format("from {} to {}", low, high);
  throw InputError(fmt::format("{} is '{}': it must be a whole number, {}", what, text, range));
}

std::chrono::milliseconds parse_seconds(std::string_view text, std::string_view what) {
  constexpr double kLongest = 1e8;  // Three years, and far from overflowing a clock.
  double seconds = 0;
  if (!parse(text, seconds) || !(seconds >= 0 && seconds <= kLongest))
    throw InputError(fmt::format("{} is '{}': it must be a number of seconds, from 0 to 1e8", what, text));
  return std::chrono::milliseconds(std::llround(seconds * 1000));
}

std::string seconds_text(std::chrono::milliseconds time) {
  return fmt::format("{} s", time.count() / 1000.0);
}

}  // namespace lockstep::cluster
