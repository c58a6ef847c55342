#pragma once

#include <chrono>
#include <string>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <vector>

#include "shm/call.h"

namespace lockstep::comm {

/// What a rank tells the others as their group is formed. No field has a line break.
struct Card {
  int rank = 0;
  /// What all ranks must agree on.
  std::string terms;
  std::string host, socket;
};

/// A store whose owner has its own business with the ranks, and does it while they trade cards there.
struct Venue : c10d::PrefixStore {
  using PrefixStore::PrefixStore;
  /// Called while ranks are missing. Returns whether one is on its way.
  virtual bool show_in() = 0;
  /// Called once all have come, and while they still keep the store alive.
  virtual void begin() = 0;
};

/// Returns the number under `key` once it is `wanted` or more, or at the timeout. Up to `ranks` wait at once.
/// The store's own wait would log a stack trace at the deadline, and could not be interrupted.
int64_t await_count(c10d::Store& store, const std::string& key, int64_t wanted, int ranks,
                    std::chrono::milliseconds timeout);

/// Returns every rank's card, by rank. If they cannot form a group, all that came get the same CommError.
std::vector<Card> trade_cards(c10d::Store& store, const Card& mine, const shm::Wording& wording,
                              std::chrono::milliseconds timeout);

/// For one rank to call once all have the cards, since a program may form its next group under the same keys.
void clear_cards(c10d::Store& store);

}  // namespace lockstep::comm
