#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "comm/engine.h"
#include "lockstep/error.h"
#include "shm/memory_wire.h"
#include "support/block_cache.h"

namespace lockstep::testing {
namespace {

using namespace std::chrono_literals;
using comm::Engine;
using kernels::Buffer;
using shm::Operation;

/// Each rank's host.
using Layout = std::vector<int>;

class Threads : public ::testing::TestWithParam<Layout> {
 protected:
  static void run(const std::function<void(Engine&)>& body) {
    has_huge_pages = true;  // so that large pieces are pulled
    comm::Topology topology{.host_of = GetParam()};
    std::vector<std::shared_ptr<shm::Segment>> segments;
    for (int rank = 0; rank < topology.size(); ++rank) {
      const int host = topology.host_of[rank];
      if (host == topology.host_count()) {
        topology.hosts.emplace_back();
        segments.push_back(std::make_shared<shm::Segment>());
      }
      segments[host]->take_seat(topology.hosts[host].size());
      topology.hosts[host].push_back(rank);
    }
    std::vector<int> names(topology.size());
    std::iota(names.begin(), names.end(), 0);
    MemoryWire::Switch hub;
    std::vector<std::jthread> threads;
    threads.reserve(names.size());
    for (const int rank : names) {
      threads.emplace_back([&, rank] {
        auto wire = topology.host_count() > 1 ? std::make_unique<MemoryWire>(hub, rank) : nullptr;
        body(*Engine::create({rank, topology, shm::Wording(names), segments[topology.host_of[rank]],
                              std::move(wire), 60s, 512}));
      });
    }
  }
};
INSTANTIATE_TEST_SUITE_P(, Threads,
                         ::testing::Values(Layout{0, 0}, Layout{0, 0, 0}, Layout{0, 0, 0, 0, 0, 0},
                                           Layout{0, 1}, Layout{0, 1, 0, 2, 1, 0}));

int32_t value(int from, int to, size_t index) { return from * 1000 + to * 100 + index * 7; }

/// Numbers in private or shared memory, contiguous or not.
struct Numbers {
  Numbers(size_t count, int64_t stride, int32_t* shared)
      : own(shared != nullptr ? 0 : count * stride),
        data(shared != nullptr ? shared : own.data()),
        count(count),
        stride(stride) {}

  int32_t& operator[](size_t index) const { return data[index * stride]; }
  Buffer buffer() const {
    return {data, 4, std::array<int64_t, 1>{static_cast<int64_t>(count)}, std::array{stride}};
  }

  std::vector<int32_t> own;
  int32_t* data;
  size_t count;
  int64_t stride;
};

void random_collective(Engine& engine, unsigned seed, int32_t* shared) {
  std::mt19937 common(seed), own(seed * 17 + engine.rank());
  const int me = engine.rank(), size = engine.size(), root = common() % size, kind = common() % 6;
  const size_t count = common() % std::array{4, 100, 5000}[common() % 3];
  const bool is_shared = common() % 2 == 0 && own() % 8 != 0 && shared != nullptr;
  std::deque<Numbers> in, out;
  std::vector<Buffer> inputs, outputs;
  for (int rank = 0; rank < size; ++rank) {
    in.emplace_back(count, own() % 10 == 0 ? 2 : 1, is_shared ? shared + rank * 2 * count : nullptr);
    out.emplace_back(count, own() % 4 == 0 ? 3 : 1, nullptr);
    for (size_t i = 0; i < count; ++i) in[rank][i] = value(me, rank, i);
    inputs.push_back(in[rank].buffer());
    outputs.push_back(out[rank].buffer());
  }
  const kernels::Reduction sum{kernels::DType::Int32};
  const auto call = [&] {
    Engine::Round round(engine, Operation::AllReduce);
    if (kind == 0) round->broadcast(round.call, inputs[0], root);
    if (kind == 1 || kind == 2) round->reduce(round.call, sum, inputs[0], kind == 1 ? root : shm::kEveryone);
    if (kind == 3) round->reduce_scatter(round.call, sum, outputs[0], inputs);
    if (kind == 4) round->all_gather(round.call, outputs, inputs[0]);
    if (kind == 5) round->all_to_all(round.call, outputs, inputs);
  };
  own() % 3 == 0 ? engine.sequencer().submit(call).wait() : call();

  size_t wrong = 0;
  for (size_t i = 0; i < count; ++i) {
    int32_t total = 0;
    for (int rank = 0; rank < size; ++rank) {
      total += value(rank, kind == 3 ? me : 0, i);
      if (kind >= 4) wrong += out[rank][i] != value(rank, kind == 5 ? me : 0, i);
    }
    if (kind == 0) wrong += in[0][i] != value(root, 0, i);
    if (kind == 1 || kind == 2) wrong += in[0][i] != (kind == 2 || me == root ? total : value(me, 0, i));
    if (kind == 3) wrong += out[0][i] != total;
  }
  EXPECT_EQ(wrong, 0) << "seed " << seed << ", operation " << kind << ", rank " << me;
}

TEST_P(Threads, RunRandomCollectives) {
  run([](Engine& engine) {
    for (unsigned round = 0; round < 4; ++round) {
      const shm::Mapping shared = engine.heap().allocate(engine.size() * 2 * 5000 * 4);
      for (unsigned i = 0; i < 30; ++i)
        random_collective(engine, 30 * round + i, reinterpret_cast<int32_t*>(shared.get()));
    }
  });
}

shm::RequestPtr start(Engine& engine, Operation operation, int peer,
                      const std::shared_ptr<Numbers>& numbers) {
  auto request = std::make_shared<shm::Request>();
  request->call = {
      .operation = operation, .dtype = kernels::DType::Int32, .root = peer, .count = numbers->count};
  request->peer = peer;
  request->buffer = numbers->buffer();
  request->owner = numbers;
  engine.start(request, /*will_wait=*/false);
  return request;
}

TEST_P(Threads, TradeMessagesBesideCollectives) {
  run([](Engine& engine) {
    std::mt19937 common(1), own(engine.rank() + 2);
    std::vector<shm::RequestPtr> requests;
    std::vector<std::pair<int, std::shared_ptr<Numbers>>> received;
    for (int i = 0; i < 600; ++i) {
      const int from = common() % engine.size(), to = common() % engine.size();
      const size_t count = common() % std::array{8, 30, 2000}[common() % 3];
      if (from == engine.rank()) {
        const auto numbers = std::make_shared<Numbers>(count, 1 + own() % 2, nullptr);
        for (size_t j = 0; j < count; ++j) (*numbers)[j] = value(i, 0, j);
        requests.push_back(start(engine, Operation::Send, to, numbers));
      }
      if (to == engine.rank()) {
        received.emplace_back(i, std::make_shared<Numbers>(count, 1 + own() % 2, nullptr));
        requests.push_back(start(engine, Operation::Recv, from, received.back().second));
      }
      if (i % 100 == 0) random_collective(engine, i, nullptr);
    }
    for (const auto& request : requests) {
      if (own() % 2 == 0) engine.mailbox().wait(*request, std::nullopt);
      while (!engine.mailbox().test(*request)) std::this_thread::yield();
    }
    for (const auto& [i, numbers] : received) {
      for (size_t j = 0; j < numbers->count; ++j) ASSERT_EQ((*numbers)[j], value(i, 0, j));
    }
  });
}

TEST_P(Threads, FailAndLeaveWithWorkInFlight) {
  for (const std::string cause : {"has left the group", "timed out", "differ"}) {
    run([&](Engine& engine) {
      const auto barrier = [&](Operation name = Operation::Barrier) {
        Engine::Round round(engine, name);
        round->barrier(round.call);
      };
      const bool is_odd_one = engine.rank() == 1;
      const auto unmatched =
          start(engine, Operation::Send, 1 - is_odd_one, std::make_shared<Numbers>(5000, 1, nullptr));
      if (is_odd_one && cause == "has left the group") return;
      if (cause == "timed out") {
        engine.host().set_timeout(200ms);
        while (is_odd_one && !engine.host().has_failed()) std::this_thread::sleep_for(10ms);
      }
      EXPECT_THAT([&] { barrier(is_odd_one ? Operation::Split : Operation::Barrier); },
                  ::testing::ThrowsMessage<CommError>(::testing::HasSubstr(cause)));
    });
  }
}

}  // namespace
}  // namespace lockstep::testing
