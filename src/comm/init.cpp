#include "lockstep/init.h"

#include <ATen/Parallel.h>
#include <fmt/format.h>

#include <atomic>
#include <set>

#include "cluster/environment.h"
#include "cluster/text.h"
#include "cluster/topology.h"
#include "comm/cards.h"
#include "launch/store.h"
#include "launch/tcp_store.h"
#include "lockstep/memory.h"

namespace lockstep {
namespace {

using namespace cluster;
using StorePointer = c10::intrusive_ptr<c10d::Store>;

/// Serves the job's store until this process ends, since groups go on using it.
void serve_store(const Job& job, const Endpoint& master) {
  static std::set<std::string> served;
  if (served.contains(master.text())) return;
  const auto address = own_address(master.host);
  if (!address)
    throw InputError(fmt::format("rank 0 runs on {}, but {} names {} as its host: set {} to an address of {}",
                                 host_name(), job.launcher, master.host, env::kMasterAddr, host_name()));
  try {
    std::ignore = launch::lockstep_torch_module()->serve(listen_on(*address, master.port)).release();
  } catch (const PortTaken& error) {
    throw InputError(fmt::format("{} in {}", error.what(), env::kMasterPort));
  }
  served.insert(master.text());
}

/// Gives this rank its share of the cores. A scheduler may have bound each rank to cores of its own, so the
/// ranks that share these are counted, not assumed.
class CoreShare {
 public:
  CoreShare() {
    static std::atomic<pid_t> divided_in = 0;
    if (divided_in.exchange(getpid()) == getpid()) return;
    if (const int count = chosen_threads()) {
      at::set_num_threads(count);  // OpenMP has read the variable, unless spawn() has set it since.
    } else {
      topology_ = read_topology();
    }
  }

  void claim(c10d::Store& room) const {
    if (topology_) room.add(key(), 1);
  }
  void apply(c10d::Store* room) const {
    if (topology_) at::set_num_threads(topology_->threads_each(room ? int(room->add(key(), 0)) : 1));
  }

 private:
  std::string key() const { return fmt::format("cores/{}/{}", host_name(), cpu_list(topology_->allowed)); }

  std::optional<Topology> topology_;
};

/// Where one call of every rank meets, under keys that are new.
///
/// A store may hold the keys of earlier calls, programs and attempts, and torchrun's restart counts may
/// differ between hosts, so no rank can work out a new prefix by itself. Instead each draws a ticket, and
/// rank 0 answers the open tickets with a number that it has just drawn, until all ranks have come.
class Room final : public comm::Venue {
 public:
  Room(const StorePointer& lobby, const Job& job, std::chrono::milliseconds timeout, CoreShare cores)
      : Venue(std::to_string(number_for(*lobby, job, timeout)), lobby),
        rank_(job.rank),
        cores_(std::move(cores)) {
    cores_.claim(*this);
  }

  bool show_in() override {
    if (rank_ != 0) return false;
    const int64_t answered = store_->add("answered", 0), drawn = store_->add("tickets", 0);
    if (answered == drawn) return false;
    for (int64_t ticket = answered + 1; ticket <= drawn; ++ticket)
      store_->set(fmt::format("answer/{}", ticket), prefix_);
    store_->add("answered", drawn - answered);
    return true;
  }

  void begin() override { cores_.apply(this); }

 private:
  static int64_t number_for(c10d::Store& lobby, const Job& job, std::chrono::milliseconds timeout) {
    if (job.rank == 0) return lobby.add("rooms", 1);
    const std::string answer = fmt::format("answer/{}", lobby.add("tickets", 1));
    if (const int64_t number = comm::await_count(lobby, answer, 1, job.size, timeout)) return number;
    throw CommError(fmt::format("init timed out after {}: rank 0 did not join", seconds_text(timeout)));
  }

  int rank_;
  CoreShare cores_;
};

Group join(const Job& job, const GroupOptions& options, const CoreShare& cores) {
  if (job.master_address.empty())
    throw InputError(fmt::format("this job spans hosts, and {} does not say which has rank 0: set {} for all",
                                 job.launcher, env::kMasterAddr));
  const Endpoint master = {parse_endpoint(job.master_address, env::kMasterAddr, 0).host, job.master_port};
  if (job.rank == 0 && !job.launcher_has_store) serve_store(job, master);
  const std::string address = reach(master, options.timeout);
  const auto store = launch::connect_tcp_store({address, master.port}, options.timeout);
  const auto lobby = c10::make_intrusive<c10d::PrefixStore>("lockstep/" + job.id, store);
  return {c10::make_intrusive<Room>(lobby, job, options.timeout, cores), job.rank, job.size, options};
}

}  // namespace

Group init(const GroupOptions& options) {
  const Job job = current_job();
  use_caching_allocator();
  const CoreShare cores;
  if (job.size == 1) {
    cores.apply(nullptr);
    return {};
  }
  try {
    return join(job, options, cores);
  } catch (const c10::DistError& error) {
    throw CommError(fmt::format("rank {} of {} heard nothing from rank 0 through the store at {}:{}: {}",
                                job.rank, job.size, job.master_address, job.master_port,
                                launch::message_of(error)));
  }
}

}  // namespace lockstep
