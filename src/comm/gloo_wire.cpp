#include "comm/gloo_wire.h"

#include <ATen/ops/from_blob.h>
#include <fmt/format.h>

#include <csignal>
#include <future>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "cluster/environment.h"
#include "cluster/network.h"

namespace lockstep::comm {
namespace {

using cluster::address_towards;
using cluster::is_loopback;
using Gloo = c10d::ProcessGroupGloo;

/// When Gloo's own deadline passes it closes every connection, which would leave no way to ask who was late.
constexpr std::chrono::hours kForever{100 * 365 * 24};

/// Gloo writes to its sockets in a way that raises SIGPIPE once a peer has died. This holds the signal back,
/// for this thread and those that it starts, and leaves the program's own handling of it alone.
class NoSigpipe {
 public:
  NoSigpipe() {
    sigemptyset(&pipe_);
    sigaddset(&pipe_, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe_, &before_);
  }
  ~NoSigpipe() {
    if (sigismember(&before_, SIGPIPE) == 1) return;
    const timespec at_once{};
    sigtimedwait(&pipe_, nullptr, &at_once);
    pthread_sigmask(SIG_UNBLOCK, &pipe_, nullptr);
  }

 private:
  sigset_t pipe_{};
  sigset_t before_{};
};

/// Gloo throws at once if the connection is closed already; a null work stands for that.
class GlooTransfer final : public Transfer {
 public:
  template <class Start>
  GlooTransfer(const std::byte* data, size_t bytes, Start start) {
    std::vector tensors{
        at::from_blob(const_cast<std::byte*>(data), {static_cast<int64_t>(bytes)}, at::kByte)};
    try {
      const NoSigpipe guard;
      work_ = start(tensors);
    } catch (const std::exception&) {
      work_ = nullptr;
    }
  }

  Result wait() override {
    try {
      if (work_) return work_->wait(kForever) ? Result::Done : Result::Interrupted;
    } catch (const std::exception&) {
      return Result::Broken;
    }
    return Result::Broken;
  }

  void interrupt() override {
    if (work_) work_->abort();
  }

 private:
  c10::intrusive_ptr<c10d::Work> work_;
};

class GlooWire final : public Wire {
 public:
  explicit GlooWire(c10::intrusive_ptr<c10d::Backend> gloo) : gloo_(std::move(gloo)) {}

  TransferPtr send(int rank, int tag, const std::byte* data, size_t bytes) override {
    return std::make_shared<GlooTransfer>(data, bytes,
                                          [&](auto& list) { return gloo_->send(list, rank, tag); });
  }
  TransferPtr receive(int rank, int tag, std::byte* data, size_t bytes) override {
    return std::make_shared<GlooTransfer>(data, bytes,
                                          [&](auto& list) { return gloo_->recv(list, rank, tag); });
  }

 private:
  c10::intrusive_ptr<c10d::Backend> gloo_;
};

/// On the store's own host its name often resolves to loopback, which no other host can use. So the other
/// ranks publish the address by which they reach the store, and such a rank takes the route towards one of
/// them.
std::string choose_address(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size) {
  auto inner = store;
  if (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(inner.get()))
    inner = prefixed->getUnderlyingNonPrefixStore();
  const auto* tcp = dynamic_cast<c10d::TCPStore*>(inner.get());
  std::string address = tcp != nullptr ? address_towards(tcp->getHost()).value_or("") : "";
  store->set(fmt::format("address/{}", rank), "@" + address);
  for (int other = 0; other < size && is_loopback(address); ++other) {
    const std::string theirs = store->get_to_str(fmt::format("address/{}", other)).substr(1);
    if (!theirs.empty() && !is_loopback(theirs)) address = address_towards(theirs).value_or(address);
  }
  return address;
}

std::shared_ptr<gloo::transport::Device> open_device(const std::string& given, const std::string& routed) {
  if (!given.empty()) return Gloo::createDeviceForHostname(given);
  if (const auto names = cluster::env::get(cluster::env::kGlooInterface)) {
    return Gloo::createDeviceForInterface(names->substr(0, names->find(',')));
  }
  return routed.empty() ? Gloo::createDefaultDevice() : Gloo::createDeviceForHostname(routed);
}

}  // namespace

std::unique_ptr<Wire> connect_gloo(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                   const GroupOptions& options) {
  try {
    const NoSigpipe guard;
    auto gloo_options = Gloo::Options::create(options.timeout);
    const std::string routed = choose_address(store, rank, size);
    // The device's thread spins while another thread holds a connection's lock. If it took that thread's core
    // on waking, it would spin for a whole time slice. It inherits this policy, under which waking takes no
    // core from anyone.
    gloo_options->devices = {std::async(std::launch::async, [&] {
                               const sched_param no_priority{};
                               pthread_setschedparam(pthread_self(), SCHED_BATCH, &no_priority);
                               return open_device(options.address, routed);
                             }).get()};
    gloo_options->threads = 1;

    return std::make_unique<GlooWire>(c10::make_intrusive<Gloo>(store, rank, size, gloo_options));
  } catch (const std::exception& error) {
    const std::string_view cause = error.what();
    throw CommError(
        fmt::format("rank {} cannot connect to the other hosts: {}. If this host has several networks, "
                    "name the right interface in GLOO_SOCKET_IFNAME",
                    rank, cause.substr(0, cause.find('\n'))));
  }
}

}  // namespace lockstep::comm
