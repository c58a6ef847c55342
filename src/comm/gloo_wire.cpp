#include "comm/gloo_wire.h"

#include <ATen/ops/from_blob.h>
#include <fmt/format.h>
#include <netdb.h>
#include <sys/socket.h>

#include <csignal>
#include <future>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "support/descriptor.h"

namespace lockstep::comm {
namespace {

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

/// The address from which this host's packets go to `host`. Connecting a datagram socket sends nothing.
std::string address_towards(const std::string& host) {
  addrinfo* found = nullptr;
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  if (getaddrinfo(host.c_str(), "1", &hints, &found) != 0) return "";
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  for (; found != nullptr; found = found->ai_next) {
    const Descriptor probe(socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    sockaddr_storage local{};
    auto* address = reinterpret_cast<sockaddr*>(&local);
    socklen_t length = sizeof local;
    char text[NI_MAXHOST];
    if (connect(probe.get(), found->ai_addr, found->ai_addrlen) == 0 &&
        getsockname(probe.get(), address, &length) == 0 &&
        getnameinfo(address, length, text, sizeof text, nullptr, 0, NI_NUMERICHOST) == 0) {
      return text;
    }
  }
  return "";
}

bool is_loopback(const std::string& address) { return address.starts_with("127.") || address == "::1"; }

/// On the store's own host its name often resolves to loopback, which no other host can use. So the other
/// ranks publish the address by which they reach the store, and such a rank takes the route towards one of
/// them.
std::string choose_address(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size) {
  auto inner = store;
  if (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(inner.get()))
    inner = prefixed->getUnderlyingNonPrefixStore();
  const auto* tcp = dynamic_cast<c10d::TCPStore*>(inner.get());
  std::string address = tcp != nullptr ? address_towards(tcp->getHost()) : "";
  store->set(fmt::format("address/{}", rank), "@" + address);
  for (int other = 0; other < size && is_loopback(address); ++other) {
    const std::string theirs = store->get_to_str(fmt::format("address/{}", other)).substr(1);
    if (!theirs.empty() && !is_loopback(theirs)) address = address_towards(theirs);
  }
  return address;
}

std::shared_ptr<gloo::transport::Device> open_device(const std::string& given, const std::string& routed) {
  if (!given.empty()) return Gloo::createDeviceForHostname(given);
  if (const auto names = c10::utils::get_env("GLOO_SOCKET_IFNAME"); names && !names->empty()) {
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
