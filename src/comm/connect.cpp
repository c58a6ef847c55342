// How groups are formed.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "comm/cards.h"
#include "comm/device_collectives.h"
#include "comm/gloo_wire.h"
#include "lockstep/group.h"
#include "lockstep/version.h"
#include "shm/handoff.h"

namespace lockstep {

struct comm::Origin {
  c10::intrusive_ptr<c10d::Store> store;
  GroupOptions options;
  /// The same on all ranks, and that of no earlier group in the store.
  std::string name;
};

namespace {

using comm::Engine;

/// Messages need memory for each pair of a host's ranks, and a thread for each rank on another host.
constexpr int kMostRanks = 4096;
constexpr size_t kMostRanksOnHost = 512;

void check(int rank, int size, const GroupOptions& options) {
  if (size < 1 || size > kMostRanks) {
    throw InputError(fmt::format("a group has from 1 to {} ranks, not {}", kMostRanks, size));
  }
  if (rank < 0 || rank >= size) throw InputError(fmt::format("a group of {} has no rank {}", size, rank));
  if (options.timeout.count() <= 0) throw InputError("a group's timeout must be positive");
  if (options.chunk_bytes < 256 || options.chunk_bytes > (64 << 20) || options.chunk_bytes % 256 != 0) {
    throw InputError(
        fmt::format("chunk_bytes must be a multiple of 256 up to 64 MiB, not {}", options.chunk_bytes));
  }
  if (!options.global_ranks.empty() && std::ssize(options.global_ranks) != size) {
    throw InputError(
        fmt::format("global_ranks has {} entries for {} ranks", options.global_ranks.size(), size));
  }
}

comm::Topology topology_of(const std::vector<comm::Card>& cards) {
  comm::Topology topology;
  std::map<std::string_view, int> numbers;
  for (int rank = 0; rank < std::ssize(cards); ++rank) {
    const int host = numbers.emplace(cards[rank].host, numbers.size()).first->second;
    topology.hosts.resize(numbers.size());
    topology.hosts[host].push_back(rank);
    topology.host_of.push_back(host);
  }
  if (topology.most_seats() > kMostRanksOnHost) {
    throw InputError(
        fmt::format("a host can have {} ranks of a group, not {}", kMostRanksOnHost, topology.most_seats()));
  }
  return topology;
}

std::shared_ptr<Engine> connect(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                GroupOptions options) {
  check(rank, size, options);
  if (options.global_ranks.empty()) {
    options.global_ranks.resize(size);
    std::iota(options.global_ranks.begin(), options.global_ranks.end(), 0);
  }
  Engine::Parts parts{.rank = rank,
                      .wording = shm::Wording(options.global_ranks),
                      .timeout = options.timeout,
                      .chunk_bytes = options.chunk_bytes,
                      .origin = std::make_shared<comm::Origin>(comm::Origin{store, options})};
  shm::Handoff handoff;
  const comm::Card mine = {.rank = rank,
                           .terms = fmt::format("{} ranks, Lockstep {} and chunks of {} bytes", size,
                                                LOCKSTEP_VERSION, options.chunk_bytes),
                           .host = fmt::format("{} {:?}", shm::host_identity(), options.host_label),
                           .socket = handoff.name()};
  const auto cards = size > 1 ? trade_cards(*store, mine, parts.wording, options.timeout) : std::vector{mine};
  parts.topology = topology_of(cards);
  parts.origin->name = cards[0].socket;

  const std::vector<int>& members = parts.topology.hosts[parts.topology.host_of[rank]];
  const int seat = std::ranges::find(members, rank) - members.begin();
  parts.segment = handoff.join(cards[members[0]].socket, members, seat, parts.wording, options.timeout);
  if (parts.topology.host_count() > 1) {
    const auto fresh_keys = c10::make_intrusive<c10d::PrefixStore>(parts.origin->name, store);
    parts.wire = comm::connect_gloo(fresh_keys, rank, size, options);
  }

  std::shared_ptr<Engine> engine = Engine::create(std::move(parts));
  Engine::Round round(*engine, shm::Operation::Init);
  round->barrier(round.call);
  if (size > 1 && rank == 0) comm::clear_cards(*store);
  // Once all are past this, none needs the store, whose host may then finish first.
  round->barrier(round.call);
  return engine;
}

}  // namespace

c10::intrusive_ptr<c10d::Store> comm::fresh_store(Engine& engine, const std::string& purpose) {
  return c10::make_intrusive<c10d::PrefixStore>(engine.origin().name + '/' + purpose, engine.origin().store);
}

Group::Group() : Group(nullptr, 0, 1) {}

Group::Group(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, const GroupOptions& options) {
  try {
    engine_ = connect(store, rank, size, options);
  } catch (const c10::DistError& error) {
    throw CommError(fmt::format("init cannot finish: rank {} lost the store, whose host may have died: {}",
                                rank, error.what_without_backtrace()));
  }
}

Group Group::split(int color, int key) const {
  struct Wish {
    int color, key, rank;
    auto operator<=>(const Wish&) const = default;
  };
  Wish mine{color, key, rank()};
  std::vector<Wish> wishes(size());
  std::vector<kernels::Buffer> places;
  places.reserve(size());
  for (Wish& wish : wishes) places.emplace_back(&wish, sizeof wish);
  Engine::Round round(*engine_, shm::Operation::Split);
  round->all_gather(round.call, places, {&mine, sizeof mine});
  std::erase_if(wishes, [&](const Wish& wish) { return wish.color != color; });
  std::ranges::sort(wishes);

  const comm::Origin& origin = engine_->origin();
  GroupOptions options = origin.options;
  options.timeout = engine_->host().timeout();
  options.global_ranks.clear();
  for (const Wish& wish : wishes) options.global_ranks.push_back(origin.options.global_ranks[wish.rank]);
  c10::intrusive_ptr<c10d::Store> store;
  if (wishes.size() > 1) {
    store = c10::make_intrusive<c10d::PrefixStore>(fmt::format("split/{}/{}", round.call.number, color),
                                                   origin.store);
  }
  Group part(store, std::ranges::find(wishes, mine) - wishes.begin(), wishes.size(), options);
  round->barrier(round.call);
  return part;
}

std::optional<Group> Group::subgroup(const std::vector<int>& ranks) const {
  const std::vector<std::string> lists = all_gather_strings(fmt::format("[{}]", fmt::join(ranks, ", ")));
  const shm::Wording& wording = engine_->host().wording();
  for (int other = 1; other < size(); ++other) {
    if (lists[other] == lists[0]) continue;
    engine_->host().fail(fmt::format("subgroup differs between ranks: rank {} lists {}; rank {} lists {}",
                                     wording.name(0), lists[0], wording.name(other), lists[other]));
  }
  for (const int member : ranks) {
    if (member < 0 || member >= size() || std::ranges::count(ranks, member) > 1) {
      throw InputError(
          fmt::format("subgroup needs distinct ranks from 0 to {}, not {}", size() - 1, lists[0]));
    }
  }
  const int place = std::ranges::find(ranks, rank()) - ranks.begin();
  const bool is_member = place < std::ssize(ranks);
  const Group part = split(is_member ? -1 : rank(), place);
  return is_member ? std::optional(part) : std::nullopt;
}

}  // namespace lockstep
