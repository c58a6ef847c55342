#include "lockstep/init.h"

#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <atomic>
#include <set>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "cluster/environment.h"
#include "cluster/text.h"
#include "cluster/topology.h"
#include "launch/store.h"
#include "launch/tcp_store.h"
#include "lockstep/memory.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;
using namespace cluster;
using Clock = std::chrono::steady_clock;
using StorePointer = c10::intrusive_ptr<c10d::Store>;

std::vector<uint8_t> bytes(const std::string& text) { return {text.begin(), text.end()}; }

StorePointer within(const std::string& prefix, const StorePointer& store) {
  return c10::make_intrusive<c10d::PrefixStore>(prefix, store);
}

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

/// Brings one call of every rank together, under keys that are new.
///
/// A store may hold the keys of earlier calls, programs and attempts, and torchrun's restart counts may
/// differ between hosts, so no rank can work out a new prefix by itself. Instead each draws a ticket, and
/// rank 0 answers the open tickets with a number that it has just drawn, until all ranks have signed in under
/// it.
class Meeting {
 public:
  Meeting(const StorePointer& store, const Job& job, std::chrono::milliseconds timeout)
      : lobby_(within("lockstep/" + job.id, store)), job_(job), timeout_(timeout) {
    number_ = job.rank == 0 ? std::to_string(lobby_->add("meetings", 1))
                            : lobby_->get_to_str(fmt::format("answer/{}", lobby_->add("tickets", 1)));
    room_ = within(number_, lobby_);
  }

  const StorePointer& room() const { return room_; }

  /// Returns when all ranks have called it. What they stored in the room before is then there.
  void gather() const {
    room_->append("present", bytes(fmt::format("{}:{},", job_.rank, job_.size)));
    if (job_.rank == 0) room_->set("verdict", bytes(admit_all()));
    if (const auto verdict = room_->get_to_str("verdict"); !verdict.empty()) throw CommError(verdict);
  }

 private:
  /// Returns what is wrong, or nothing.
  std::string admit_all() const {
    const auto deadline = Clock::now() + timeout_;
    int64_t answered = lobby_->add("answered", 0);
    for (auto pause = 100us;; pause = std::min<std::chrono::microseconds>(pause * 5 / 4, 20ms)) {
      for (const int64_t drawn = lobby_->add("tickets", 0); answered < drawn;) {
        lobby_->set(fmt::format("answer/{}", answered + 1), bytes(number_));
        answered = lobby_->add("answered", 1);
      }
      std::set<int> absent;
      for (int rank = 0; rank < job_.size; ++rank) absent.insert(absent.end(), rank);
      for (const auto& entry : split(room_->get_to_str("present"), ',')) {
        const auto claim = split(entry, ':');
        if (claim.empty()) continue;
        if (std::stoi(claim[1]) != job_.size)
          return fmt::format("ranks disagree on the job's size: rank 0 was told {}, and rank {} was told {}",
                             job_.size, claim[0], claim[1]);
        if (absent.erase(std::stoi(claim[0])) == 0) return fmt::format("two processes are rank {}", claim[0]);
      }
      if (absent.empty()) return "";
      if (Clock::now() > deadline)
        return fmt::format("rank{} {} of {} did not call lockstep::init() within {}",
                           absent.size() > 1 ? "s" : "", fmt::join(absent, ", "), job_.size,
                           seconds_text(timeout_));
      std::this_thread::sleep_for(pause);
    }
  }

  StorePointer lobby_, room_;
  Job job_;
  std::chrono::milliseconds timeout_;
  std::string number_;
};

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

Group join(const Job& job, const GroupOptions& options, const CoreShare& cores) {
  if (job.master_address.empty())
    throw InputError(fmt::format("this job spans hosts, and {} does not say which has rank 0: set {} for all",
                                 job.launcher, env::kMasterAddr));
  const Endpoint master = {parse_endpoint(job.master_address, env::kMasterAddr, 0).host, job.master_port};
  if (job.rank == 0 && !job.launcher_has_store) serve_store(job, master);
  const std::string address = reach(master, options.timeout);
  // Rank 0 knows who is absent, so the others wait a little longer, for its word.
  const auto store = launch::connect_tcp_store({address, master.port}, options.timeout + 2s);

  const Meeting meeting(store, job, options.timeout);
  c10d::Store& room = *meeting.room();
  cores.claim(room);

  meeting.gather();
  cores.apply(&room);

  return {within("world", meeting.room()), job.rank, job.size, options};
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
