#include "launch/rendezvous.h"

#include <fmt/format.h>
#include <sys/eventfd.h>

#include <condition_variable>
#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>

#include "cluster/text.h"
#include "launch/store.h"

namespace lockstep::launch {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Fault, round, blame, microseconds, exit_code, text, last_lines)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Status, id, name, terms, node_rank, workers, role, reached, beat, state,
                                   round, faults, leaving, notices, notice_signal, failed_on_notice,
                                   store_port)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Member, id, workers, role)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Plan, version, phase, round, members, address, store_port, signal, notices,
                                   notice_signal, news, news_number, exit_code, refusals)

namespace {

using namespace std::chrono_literals;
using cluster::Endpoint;
using cluster::Listener;
using cluster::seconds_text;

/// How often hosts look at the store while the job waits for them.
constexpr auto kBriskPoll = 10ms;
/// What accepts a connection and then stays silent for this long is no store.
constexpr auto kLongestGreeting = 30s;

/// The number changes with the form of a Status or a Plan, so that different versions never misread each
/// other.
std::string key(std::string_view name) { return fmt::format("lockstep-run/1/{}", name); }

// CBOR, because a worker's last lines need not be UTF-8.
template <class Value>
std::string encode(const Value& value) {
  std::string bytes;
  nlohmann::json::to_cbor(value, bytes);
  return bytes;
}

template <class Value>
Value decode(const std::string& bytes) {
  return nlohmann::json::from_cbor(bytes).get<Value>();
}

std::shared_ptr<const Listener> share_listener(const std::string& address, uint16_t port) {
  return std::make_shared<Listener>(cluster::listen_on(address, port));
}

/// A job on one host: the coordinator is called directly, and every round's store has the same port.
class OneHost : public Rendezvous {
 public:
  explicit OneHost(const RunConfig& config)
      : coordinator_(config.rules),
        listener_(share_listener(config.rendezvous.endpoint.host, config.rendezvous.endpoint.port)) {}

  std::optional<Plan> exchange(const Status& status) override {
    store_.check();
    return coordinator_.update({status}, Clock::now());
  }
  Endpoint prepare_store(const Plan&) override {
    store_.stop();
    return listener_->endpoint;
  }
  void serve_store() override { store_.start(listener_); }

 private:
  Coordinator coordinator_;
  std::shared_ptr<const Listener> listener_;
  StoreServer store_;
};

/// The address on which this host is to serve the store, if it is to.
std::optional<std::string> address_to_serve(const RendezvousConfig& config) {
  if (config.is_host == false) return std::nullopt;
  auto named = cluster::own_address(config.endpoint.host);
  if (!named && !config.is_host) return std::nullopt;
  if (named && (*named != cluster::kEveryAddress || config.local_address.empty())) return named;
  if (!config.local_address.empty()) return cluster::own_address(config.local_address);
  throw InputError(
      fmt::format("this host, {}, is to serve the job's store, but {} is not one of its addresses: "
                  "name one that is, or give --local-addr the address to listen on",
                  cluster::host_name(), config.endpoint.host));
}

/// The thread that talks to the store, and what it shares with the main one. A call to a store that has been
/// cut off never returns, so the main thread makes none, and may exit while this one is stuck.
struct Courier {
  RunConfig config;
  std::optional<Listener> listener;
  Descriptor wake{checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "open an event")};

  std::mutex mutex;
  std::condition_variable status_changed;
  Status status;
  bool status_is_new = true;
  std::optional<Plan> plan;
  std::string reached;
  /// When the last exchange that succeeded began: no later than when the coordinator last heard of us.
  Clock::time_point last_heard;
  std::exception_ptr error;
  bool finished = false;

  void run() {
    try {
      talk();
    } catch (...) {
      const std::lock_guard lock(mutex);
      error = std::current_exception();
    }
    const std::lock_guard lock(mutex);
    finished = true;
    eventfd_write(wake.get(), 1);
  }

 private:
  void connect() {
    const auto& where = config.rendezvous;
    const auto address = listener ? listener->endpoint.host : reach(where.endpoint, where.connect_timeout);
    const auto& torch = load_torch_module();
    if (listener) {
      store_ = torch.serve(*listener);
    } else {
      const auto patience = std::min<std::chrono::milliseconds>(where.connect_timeout, kLongestGreeting);
      store_ = torch.connect({address, where.endpoint.port}, patience);
      try {
        store_->get({key("version")});
      } catch (const CommError&) {
        throw CommError(
            fmt::format("the store at {} is not that of a `lockstep run` of this version: is the "
                        "port another job's?",
                        where.endpoint.text()));
      }
    }
    const std::lock_guard lock(mutex);
    reached = address;
  }

  void talk() {
    connect();
    for (int64_t beat = 0;;) {
      std::unique_lock lock(mutex);
      const bool calm = plan && plan->phase == Plan::Running;
      const auto pause =
          calm ? config.rendezvous.poll : std::min(config.rendezvous.poll, kBriskPoll * (1 + idle_ / 50));
      status_changed.wait_for(lock, pause, [&] { return status_is_new; });
      const auto now = Clock::now();
      const bool is_new = std::exchange(status_is_new, false);
      const bool beats = is_new || now - last_heard >= config.rendezvous.heartbeat / 2;
      idle_ = is_new ? 0 : idle_ + 1;
      Status mine = status;
      mine.reached = reached;
      lock.unlock();

      if (beats) {
        mine.beat = ++beat;
        store_->set(key("host/" + mine.id), encode(mine));
        if (beat == 1) store_->append(key("hosts"), mine.id + ",");
      }
      if (listener) coordinate();
      const auto news = read_plan();

      lock.lock();
      if (beats) last_heard = now;
      if (news) {
        plan = news;
        eventfd_write(wake.get(), 1);
      }
      if (mine.state == Status::Gone && (!listener || coordinator_->is_finished())) return;
    }
  }

  void coordinate() {
    std::vector<std::string> keys;
    for (const auto& id : cluster::split(store_->get({key("hosts")}).front(), ','))
      if (!id.empty()) keys.push_back(key("host/" + id));
    std::vector<Status> hosts;
    for (const auto& bytes : store_->get(keys)) hosts.push_back(decode<Status>(bytes));
    if (!coordinator_) coordinator_.emplace(config.rules);
    const Plan& next = coordinator_->update(hosts, Clock::now());
    if (std::to_string(next.version) == version_) return;
    store_->set(key("plan"), encode(next));
    store_->set(key("version"), std::to_string(next.version));
  }

  /// The plan grows with the job, so it is fetched only when it has changed.
  std::optional<Plan> read_plan() {
    auto version = store_->get({key("version")}).front();
    if (version == version_) return std::nullopt;
    version_ = std::move(version);
    return decode<Plan>(store_->get({key("plan")}).front());
  }

  std::unique_ptr<Store> store_;
  std::optional<Coordinator> coordinator_;
  std::string version_;
  int idle_ = 0;
};

/// A job on several hosts. Its first workers meet in the hosts' own store, on the port that the user named.
/// Later rounds each get a new store on a new port, which no worker of an earlier round can find.
class ManyHosts : public Rendezvous {
 public:
  explicit ManyHosts(const RunConfig& config) : courier_(std::make_shared<Courier>()) {
    courier_->config = config;
    const auto address = address_to_serve(config.rendezvous);
    if (!address) return;
    try {
      courier_->listener = cluster::listen_on(*address, config.rendezvous.endpoint.port);
    } catch (const cluster::PortTaken&) {
      // Unless this one was told to serve, another launcher on this machine may have come first.
      if (config.rendezvous.is_host) throw;
      return;
    }
    listen_address_ = *address;
  }

  std::optional<Plan> exchange(const Status& status) override {
    store_.check();
    Courier& courier = *courier_;
    eventfd_t ignored = 0;
    eventfd_read(courier.wake.get(), &ignored);
    Status mine = status;
    if (serves_store()) mine.store_port = port_for(status);

    const std::lock_guard lock(courier.mutex);
    if (auto bytes = encode(mine); bytes != published_) {
      courier.status = std::move(mine);
      courier.status_is_new = true;
      courier.status_changed.notify_one();
      if (std::exchange(published_, std::move(bytes)).empty()) std::thread(&Courier::run, courier_).detach();
    }
    if (status.state != Status::Gone && !(courier.plan && courier.plan->phase == Plan::Ended)) check_line();
    return courier.plan;
  }

  int wake_fd() const override { return courier_->wake.get(); }
  bool serves_store() const override { return courier_->listener.has_value(); }

  bool may_leave() const override {
    const std::lock_guard lock(courier_->mutex);
    return courier_->finished || !courier_->plan || is_silent();
  }

  Endpoint prepare_store(const Plan& plan) override {
    store_.stop();
    const std::lock_guard lock(courier_->mutex);
    const bool known_to_peers = !cluster::is_loopback(courier_->reached) || plan.address.empty();
    return {known_to_peers ? courier_->reached : plan.address, plan.store_port};
  }

  void serve_store() override {
    if (next_) store_.start(std::move(next_));
  }

 private:
  uint16_t port_for(const Status& status) {
    if (status.state != Status::Ready || status.round <= 0) return courier_->listener->endpoint.port;
    if (!next_) next_ = share_listener(listen_address_, 0);
    return next_->endpoint.port;
  }

  bool is_silent() const { return Clock::now() - courier_->last_heard > courier_->config.rules.silence; }

  void check_line() const {
    const auto lose = [&](const std::string& reason) {
      throw CommError(
          fmt::format("lost the job's store at {}: {}. Its host has ended, or this one is cut off",
                      courier_->config.rendezvous.endpoint.text(), reason));
    };
    try {
      if (courier_->error) std::rethrow_exception(courier_->error);
    } catch (const CommError& error) {
      if (!courier_->plan) throw;
      lose(error.what());
    }
    if (courier_->plan && !serves_store() && is_silent())
      lose("no answer for " + seconds_text(courier_->config.rules.silence));
  }

  std::shared_ptr<Courier> courier_;
  std::string published_;
  std::string listen_address_;
  std::shared_ptr<const Listener> next_;
  StoreServer store_;
};

}  // namespace

std::unique_ptr<Rendezvous> Rendezvous::open(const RunConfig& config) {
  if (config.is_one_host()) return std::make_unique<OneHost>(config);
  return std::make_unique<ManyHosts>(config);
}

}  // namespace lockstep::launch
