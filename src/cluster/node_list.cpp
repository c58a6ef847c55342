#include "cluster/node_list.h"

#include <fmt/format.h>

#include "cluster/text.h"
#include "lockstep/error.h"

namespace lockstep::cluster {
namespace {

using Names = std::vector<std::string>;

constexpr size_t kMostEntries = 1'000'000;
constexpr size_t kLongestName = 255;

void check_count(size_t count) {
  if (count > kMostEntries) throw InputError("it has over a million entries");
}

/// The numbers that "001,003-004" stands for, each as wide as the start of its range.
Names expand_ranges(std::string_view ranges) {
  Names numbers;
  for (const auto& range : split(ranges, ',')) {
    const auto ends = split(range, '-');
    if (ends.empty() || ends.size() > 2) throw InputError(fmt::format("'{}' is not a range", range));
    const int64_t first = parse_integer(ends.front(), "the start of a range");
    const int64_t last = parse_integer(ends.back(), "the end of a range", first);
    check_count(numbers.size() + (last - first + 1));
    const size_t width = std::min(ends.front().size(), kLongestName + 1);
    for (int64_t number = first; number <= last; ++number)
      numbers.push_back(fmt::format("{:0{}}", number, width));
  }
  if (numbers.empty()) throw InputError("its brackets are empty");
  return numbers;
}

Names product(const Names& heads, const Names& tails) {
  check_count(heads.size() * tails.size());
  Names names;
  for (const auto& head : heads) {
    for (const auto& tail : tails) {
      if (head.size() + tail.size() > kLongestName) throw InputError("a name is over 255 characters long");
      names.push_back(head + tail);
    }
  }
  return names;
}

/// Expands the entry at the front of `rest`, and removes it with its comma.
Names take_entry(std::string_view& rest) {
  Names names = {""};
  while (!rest.empty() && rest.front() != ',') {
    if (rest.front() == ']') throw InputError("a ']' has no '['");
    size_t length = std::min(rest.find_first_of("[],"), rest.size());
    if (length > 0) {
      names = product(names, {std::string(rest.substr(0, length))});
    } else {
      length = rest.find(']') + 1;
      if (length == 0) throw InputError("a '[' has no ']'");
      names = product(names, expand_ranges(rest.substr(1, length - 2)));
    }
    rest.remove_prefix(length);
  }
  if (!rest.empty()) rest.remove_prefix(1);
  return names;
}

}  // namespace

std::vector<std::string> expand_node_list(std::string_view list) try {
  Names names;
  for (auto rest = list; !rest.empty();) {
    for (auto& name : take_entry(rest))
      if (!name.empty()) names.push_back(std::move(name));
    check_count(names.size());
  }
  if (names.empty()) throw InputError("it names no node");
  return names;
} catch (const InputError& error) {
  throw InputError(fmt::format("the node list '{:.200}' is malformed: {}", list, error.what()));
}

std::vector<int> expand_task_counts(std::string_view counts) try {
  std::vector<int> tasks;
  for (const auto& entry : split(counts, ',')) {
    const size_t mark = entry.ends_with(')') ? entry.find("(x") : std::string::npos;
    size_t repeats = 1;
    if (mark != std::string::npos)
      repeats = parse_integer(entry.substr(mark + 2, entry.size() - mark - 3), "a number of nodes", 1);
    check_count(tasks.size() + repeats);
    tasks.insert(tasks.end(), repeats, int(parse_integer(entry.substr(0, mark), "a number of tasks")));
  }
  return tasks;
} catch (const InputError& error) {
  throw InputError(fmt::format("the task counts '{:.200}' are malformed: {}", counts, error.what()));
}

}  // namespace lockstep::cluster
