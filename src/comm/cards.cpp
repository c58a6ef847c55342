// Each rank adds its card to one list, and counts itself. It reads the list when the count reaches the
// group's size, so waiting costs the store little. A rank that finds fault with the list raises the count
// past any size, which makes the others read it too.

#include "comm/cards.h"

#include <fmt/format.h>

#include <sstream>
#include <thread>

#include "lockstep/error.h"
#include "shm/host.h"

namespace lockstep::comm {
namespace {

constexpr auto kCardsKey = "cards", kCountKey = "count", kRefusalsKey = "refusals";
constexpr int64_t kAlarmCount = int64_t{1} << 32;

std::vector<Card> read_cards(c10d::Store& store) {
  std::istringstream lines(store.get_to_str(kCardsKey));
  std::vector<Card> cards;
  for (std::string rank; std::getline(lines, rank);) {
    Card& card = cards.emplace_back(Card{std::stoi(rank)});
    for (std::string* field : {&card.terms, &card.host, &card.socket}) std::getline(lines, *field);
  }
  std::ranges::stable_sort(cards, {}, &Card::rank);
  return cards;
}

/// Why these cards make no group, or nothing.
std::string fault_of(const std::vector<Card>& cards, const shm::Wording& wording,
                     std::chrono::milliseconds timeout) {
  const auto name = [&](const Card& card) {
    return card.rank < wording.size() ? wording.name(card.rank) : card.rank;
  };
  for (const Card& card : cards) {
    if (card.terms == cards[0].terms) continue;
    return fmt::format("init differs between ranks: rank {} has {}; rank {} has {}", name(cards[0]),
                       cards[0].terms, name(card), card.terms);
  }
  if (const auto twin = std::ranges::adjacent_find(cards, {}, &Card::rank); twin != cards.end()) {
    return fmt::format(
        "two processes are rank {}. Each rank needs a number of its own, and each group a fresh store",
        name(*twin));
  }
  std::vector<int> absent;
  for (int rank = 0; rank < wording.size(); ++rank) {
    if (!std::ranges::binary_search(cards, rank, {}, &Card::rank)) absent.push_back(rank);
  }
  if (absent.empty()) return "";
  return fmt::format("init timed out after {:g} s: {} did not join", timeout.count() / 1e3,
                     wording.ranks(absent));
}

}  // namespace

int64_t await_count(c10d::Store& store, const std::string& key, int64_t wanted, int ranks,
                    std::chrono::milliseconds timeout) {
  using namespace std::chrono_literals;
  // The store answers all ranks in turn.
  const shm::Clock::duration longest_pause = 10ms + ranks * 25us;
  auto* venue = dynamic_cast<Venue*>(&store);
  const auto start = shm::Clock::now();
  for (auto last_news = start; true;) {
    const int64_t count = store.add(key, 0);
    const auto now = shm::Clock::now();
    if (count >= wanted || std::chrono::floor<std::chrono::milliseconds>(now - start) >= timeout)
      return count;
    if (venue != nullptr && venue->show_in()) last_news = now;
    std::this_thread::sleep_for(std::min((now - last_news) / 8, longest_pause));
    shm::check_interrupt();
  }
}

std::vector<Card> trade_cards(c10d::Store& store, const Card& mine, const shm::Wording& wording,
                              std::chrono::milliseconds timeout) {
  const std::string lines = fmt::format("{}\n{}\n{}\n{}\n", mine.rank, mine.terms, mine.host, mine.socket);
  store.append(kCardsKey, {lines.begin(), lines.end()});
  store.add(kCountKey, 1);
  await_count(store, kCountKey, wording.size(), wording.size(), timeout);
  std::vector<Card> cards = read_cards(store);
  const std::string fault = fault_of(cards, wording, timeout);
  if (fault.empty()) {
    if (auto* venue = dynamic_cast<Venue*>(&store)) venue->begin();
    return cards;
  }
  // Rank 0 may be serving the store, so it stays until the others have read the list.
  store.add(kCountKey, kAlarmCount);
  try {
    store.add(kRefusalsKey, 1);
    if (mine.rank == 0)
      await_count(store, kRefusalsKey, std::ssize(cards), wording.size(), std::chrono::seconds(2));
  } catch (const c10::DistError&) {  // NOLINT(bugprone-empty-catch): the fault is the better message
  }
  throw CommError(fault);
}

void clear_cards(c10d::Store& store) {
  for (const char* key : {kCardsKey, kCountKey, kRefusalsKey}) store.deleteKey(key);
}

}  // namespace lockstep::comm
