#include "shm/call.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

namespace lockstep::shm {
namespace {

std::string_view fate(Status::State state) {
  if (state == Status::State::Left) return "has left the group";
  if (state == Status::State::Threw) return "has left the group with an exception";
  return "has died, or exited without leaving the group";
}

}  // namespace

std::string Wording::ranks(std::span<const int> ranks) const {
  std::vector<int> sorted;
  for (const int rank : ranks) sorted.push_back(name(rank));
  std::ranges::sort(sorted);
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < sorted.size(); first = ++last) {
    while (last + 1 < sorted.size() && sorted[last + 1] == sorted[last] + 1) ++last;
    runs.push_back(first == last ? fmt::to_string(sorted[first])
                                 : fmt::format("{}-{}", sorted[first], sorted[last]));
  }
  return fmt::format("{} {}", sorted.size() == 1 ? "rank" : "ranks", fmt::join(runs, ", "));
}

std::string Wording::tensor(kernels::DType dtype, uint64_t count) {
  return fmt::format("{}[{}]", name_of(dtype), count);
}

std::string_view Wording::op(ReduceOp op) {
  static constexpr std::string_view kNames[] = {"sum", "average",     "product",    "min",
                                                "max", "bitwise and", "bitwise or", "bitwise xor"};
  return kNames[static_cast<size_t>(op)];
}

std::string_view Wording::operation(Operation operation) {
  static constexpr std::string_view kNames[] = {
      "nothing",    "init",   "split",   "shared_zeros",   "barrier",    "broadcast", "all_reduce", "reduce",
      "all_gather", "gather", "scatter", "reduce_scatter", "all_to_all", "send",      "recv"};
  return kNames[static_cast<size_t>(operation)];
}

std::string Wording::title(const Call& call) {
  if (call.is_message() || call.operation <= Operation::Init) return std::string(operation(call.operation));
  return fmt::format("{} #{}", operation(call.operation), call.number);
}

std::string Wording::arguments(const Call& call) const {
  using enum Operation;
  const Operation kind = call.operation;
  if (kind <= Split || kind == Barrier) return "";
  std::string text = tensor(call.dtype, call.count);
  if (call.on_device) text += " on a GPU";
  if (kind == AllReduce || kind == Reduce || kind == ReduceScatter) {
    text = fmt::format("{} of {}", op(call.op), text);
  }
  const std::string_view direction = kind == Broadcast || kind == Scatter || kind == Recv ? "from" : "to";
  if (call.root >= 0 && call.root < size()) {
    text += fmt::format(" {} rank {}", direction, name(call.root));
  } else if (kind == Recv) {
    text += " from any rank";
  }
  if (call.is_message()) text += fmt::format(", tag {}", static_cast<int32_t>(call.detail));
  return text;
}

std::string Wording::call(const Call& call) const {
  const std::string text = arguments(call);
  return text.empty() ? title(call) : fmt::format("{} ({})", title(call), text);
}

std::string Wording::grouped(const std::vector<std::string>& phrases) const {
  std::map<std::string, std::vector<int>> speakers;
  for (int rank = 0; rank < size(); ++rank) speakers[phrases[rank]].push_back(rank);
  std::vector<std::string> clauses;
  for (int rank = 0; rank < size(); ++rank) {
    const auto& alike = speakers[phrases[rank]];
    if (alike.front() == rank) clauses.push_back(fmt::format("{} {}", ranks(alike), phrases[rank]));
  }
  return fmt::to_string(fmt::join(clauses, "; "));
}

std::string Wording::mismatch(std::span<const Call> calls) const {
  const std::string first = title(calls[0]);
  const bool same_title = std::ranges::all_of(calls, [&](const Call& each) { return title(each) == first; });
  std::vector<std::string> phrases;
  for (const Call& each : calls) phrases.push_back("called " + (same_title ? arguments(each) : call(each)));
  const std::string subject = same_title ? first + " differs" : "collective calls differ";
  return fmt::format("{} between ranks: {}", subject, grouped(phrases));
}

std::string Wording::departure(const Call& call, int rank, Status::State state) const {
  return fmt::format("{} cannot finish: rank {} {}", this->call(call), name(rank), fate(state));
}

std::string Wording::timeout(int waiter, const Call& call, std::span<const Status> statuses,
                             std::chrono::milliseconds limit) const {
  std::vector<int> absent;
  std::vector<std::string> phrases;
  for (int rank = 0; rank < size(); ++rank) {
    const Status& status = statuses[rank];
    const bool waiting = status.state == Status::State::Waiting;
    const bool needed = !call.is_message() || call.root == kEveryone || call.root == rank;
    const bool present = waiting && !call.is_message() && status.last.agrees_with(call);
    if (rank != waiter && needed && !present) absent.push_back(rank);
    if (status.state == Status::State::Silent) {
      phrases.emplace_back("gave no answer (frozen, or cut off)");
    } else {
      phrases.push_back(fmt::format("{} {}", waiting ? "waited in" : "last called", this->call(status.last)));
      if (status.is_gone()) phrases.back() += fmt::format(" and {}", fate(status.state));
    }
  }
  const std::string who = absent.empty()
                              ? "every rank is waiting, so the link between two of them may be cut"
                              : ranks(absent) + (absent.size() == 1 ? " is absent" : " are absent");
  return fmt::format("{} timed out after {:g} s: {}. Last calls: {}", this->call(call), limit.count() / 1e3,
                     who, grouped(phrases));
}

}  // namespace lockstep::shm
