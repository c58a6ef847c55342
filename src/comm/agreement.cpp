#include "lockstep/agreement.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace lockstep {
namespace {

// The line of `text` that holds `position`.
std::string line_at(const std::string& text, size_t position) {
  const size_t start = position == 0 ? 0 : text.rfind('\n', position - 1) + 1;
  return start == text.size() ? "nothing there" : text.substr(start, text.find('\n', start) - start);
}

}  // namespace

void require_same(const Group& group, std::string_view what, const std::vector<std::string>& facts) {
  std::string own;
  for (const std::string& fact : facts) own += fact + '\n';
  const auto all = group.all_gather_strings(own);
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] == all[0]) continue;
    const size_t position = std::ranges::mismatch(all[0], all[rank]).in1 - all[0].begin();
    throw InputError(fmt::format("{} differs between ranks: rank 0 has {}, rank {} has {}", what,
                                 line_at(all[0], position), rank, line_at(all[rank], position)));
  }
}

void fail_together(const Group& group, const std::function<void()>& local) {
  std::string own;
  try {
    local();
  } catch (const c10::Error& error) {
    own = std::string("!") + error.what_without_backtrace();
  } catch (const std::exception& error) {
    own = std::string("!") + error.what();
  }
  const auto all = group.all_gather_strings(own);
  const auto first = std::ranges::find_if(all, [](const std::string& outcome) { return !outcome.empty(); });
  if (first == all.end()) return;
  const std::string who = first == all.begin() ? "" : fmt::format("rank {}: ", first - all.begin());
  throw Error(who + first->substr(1));
}

}  // namespace lockstep
