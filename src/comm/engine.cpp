#include "comm/engine.h"

#include <fmt/format.h>
#include <pthread.h>

#include "lockstep/error.h"

namespace lockstep::comm {
namespace {

/// How many forks lie between the first process and this one.
unsigned generation = 0;
const int kWatchingForks = pthread_atfork(nullptr, nullptr, [] { ++generation; });

shm::HostOptions host_options(const Engine::Parts& parts) {
  const std::vector<int>& members = parts.topology.hosts[parts.topology.host_of[parts.rank]];
  const int seat = std::ranges::find(members, parts.rank) - members.begin();
  return {members, seat, parts.timeout, parts.chunk_bytes};
}

}  // namespace

std::shared_ptr<Engine> Engine::create(Parts parts) {
  return {new Engine(std::move(parts)), [](Engine* engine) {
            if (engine->generation_ == generation) delete engine;
          }};
}

Engine::Engine(Parts parts)
    : rank_(parts.rank),
      topology_(parts.topology),
      generation_(generation),
      origin_(parts.origin),
      host_(parts.segment, parts.wording, host_options(parts)),
      heap_(host_),
      local_(host_, heap_),
      mailbox_(host_, [this](int rank) { return links_->state(rank, /*is_closed=*/false); }),
      collectives_(&local_),
      sequencer_(std::in_place, [this](const std::string& what) {
        host_.abort(fmt::format("rank {} {}", host_.wording().name(rank_), what));
      }) {
  if (!parts.wire) return;
  links_ = std::make_unique<Links>(host_, mailbox_, std::move(parts.wire));
  hierarchy_ = std::make_unique<Hierarchy>(host_, heap_, local_, links_->network(), topology_);
  collectives_ = hierarchy_.get();
}

// Both use the rest, and the tasks may use the GPU.
Engine::~Engine() {
  sequencer_.reset();
  on_device.reset();
}

shm::Status::State Engine::state_of(int rank) {
  const int seat = host_.seat_of(rank);
  return seat >= 0 ? host_.status(seat).state : links_->state(rank, /*is_closed=*/false);
}

void Engine::check_owner() const {
  if (generation_ != generation) {
    throw InputError("this group was formed before a fork, so only the parent process can use it");
  }
}

void Engine::start(const shm::RequestPtr& request, bool will_wait) {
  check_owner();
  host_.begin(request->call);
  if (request->call.operation == shm::Operation::Send && host_.seat_of(request->peer) < 0) {
    links_->send(request, will_wait);
  } else {
    mailbox_.start(request, will_wait);
  }
}

}  // namespace lockstep::comm
