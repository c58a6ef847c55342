#include "cluster/network.h"

#include <fmt/format.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <thread>
#include <vector>

#include "cluster/text.h"
#include "shm/host.h"

namespace lockstep::cluster {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

struct Address {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  Address() = default;
  explicit Address(const sockaddr* from)
      : size(from->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6)) {
    std::memcpy(&storage, from, size);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  Descriptor open(int type) const { return Descriptor(socket(storage.ss_family, type | SOCK_CLOEXEC, 0)); }

  Endpoint endpoint() const {
    char host[NI_MAXHOST] = "", port[NI_MAXSERV] = "0";
    getnameinfo(get(), size, host, sizeof host, port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV);
    return {host, uint16_t(std::stoi(port))};
  }
};

Endpoint local_end(const Descriptor& socket) {
  Address address;
  checked(getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address.storage), &address.size),
          "read a socket's address");
  return address.endpoint();
}

/// IPv4 first, so that all hosts prefer the same address of a name that has both kinds.
std::vector<Address> resolve(const Endpoint& endpoint) {
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  std::vector<Address> addresses;
  if (getaddrinfo(endpoint.host.c_str(), std::to_string(endpoint.port).c_str(), &hints, &found) != 0)
    return addresses;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next)
    addresses.emplace_back(entry->ai_addr);
  freeaddrinfo(found);
  std::ranges::stable_sort(addresses, {}, &Address::size);
  return addresses;
}

/// This host's addresses, each with its interface.
std::map<std::string, std::string> interfaces() {
  ifaddrs* found = nullptr;
  checked(getifaddrs(&found), "list the network interfaces");
  std::map<std::string, std::string> names;
  for (const ifaddrs* entry = found; entry != nullptr; entry = entry->ifa_next) {
    const sockaddr* address = entry->ifa_addr;
    if (address != nullptr && (address->sa_family == AF_INET || address->sa_family == AF_INET6))
      names[Address(address).endpoint().host] = entry->ifa_name;
  }
  freeifaddrs(found);
  return names;
}

/// Returns 0 or the reason, as an errno.
int try_to_connect(const Address& address, std::chrono::microseconds patience) {
  const Descriptor socket = address.open(SOCK_STREAM);
  const timeval limit = {patience / 1s, (patience % 1s).count()};
  setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
  if (!socket || connect(socket.get(), address.get(), address.size) != 0)
    return errno == EINPROGRESS ? ETIMEDOUT : errno;
  // While nothing listens on a local port, a socket that is handed that very port connects to itself.
  if (local_end(socket).text() != address.endpoint().text()) return 0;
  const linger reset = {.l_onoff = 1, .l_linger = 0};
  setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
  return ECONNREFUSED;
}

}  // namespace

std::string Endpoint::text() const {
  return (host.find(':') == std::string::npos ? host : "[" + host + "]") + ":" + std::to_string(port);
}

Endpoint parse_endpoint(std::string_view text, std::string_view what, uint16_t default_port) {
  Endpoint endpoint = {std::string(text), default_port};
  const size_t colon = text.rfind(':');
  if (colon != std::string_view::npos && (text.find(':') == colon || text[colon - 1] == ']')) {
    endpoint.host = text.substr(0, colon);
    endpoint.port = parse_integer(text.substr(colon + 1), fmt::format("the port in {}", what), 0, UINT16_MAX);
  }
  if (endpoint.host.starts_with('[') && endpoint.host.ends_with(']'))
    endpoint.host = endpoint.host.substr(1, endpoint.host.size() - 2);
  const auto is_allowed = [](unsigned char c) { return std::isalnum(c) || std::strchr(".-_:%", c); };
  if (endpoint.host.empty() || !std::ranges::all_of(endpoint.host, is_allowed))
    throw InputError(fmt::format("{} is '{}': it must be HOST or HOST:PORT", what, text));
  return endpoint;
}

std::string host_name() {
  char name[HOST_NAME_MAX + 1] = "";
  checked(gethostname(name, HOST_NAME_MAX), "read the host's name");
  return name;
}

bool is_loopback(const std::string& address) { return address.starts_with("127.") || address == "::1"; }

std::optional<std::string> own_address(const std::string& host) {
  const auto own = interfaces();
  const auto addresses = resolve({host});
  std::optional<std::string> loopback;
  for (const Address& entry : addresses) {
    std::string address = entry.endpoint().host;
    if (address == kEveryAddress) return address;
    if (!is_loopback(address) && own.contains(address)) return address;
    if (is_loopback(address) && !loopback) loopback = address;
  }
  const auto first_label = [](const std::string& name) { return name.substr(0, name.find('.')); };
  const bool own_name = first_label(host) != "localhost" && first_label(host) == first_label(host_name());
  if (own_name && (loopback || addresses.empty())) return kEveryAddress;
  return loopback;
}

Listener listen_on(const std::string& address, uint16_t port) {
  const Endpoint wanted = {address, port};
  const Address target = resolve(wanted).at(0);
  Descriptor socket = target.open(SOCK_STREAM);
  const int on = 1;
  setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (!socket || bind(socket.get(), target.get(), target.size) != 0 || listen(socket.get(), SOMAXCONN) != 0) {
    if (errno != EADDRINUSE) throw_system_error("listen on " + wanted.text());
    throw PortTaken(fmt::format("port {} on {} is already in use: name another", port, address));
  }
  Endpoint endpoint = local_end(socket);
  if (address == kEveryAddress) endpoint.host = kLoopback;
  return {std::move(socket), endpoint};
}

std::string reach(const Endpoint& endpoint, std::chrono::milliseconds timeout) {
  const auto deadline = Clock::now() + timeout;
  std::string reason = "its name does not resolve";
  for (auto pause = 2ms;; pause = std::min(pause * 2, 250ms)) {
    auto addresses = resolve(endpoint);
    if (addresses.empty() && own_address(endpoint.host)) addresses = resolve({kLoopback, endpoint.port});
    for (const Address& address : addresses) {
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
      const int error = try_to_connect(address, std::clamp(left, 200ms, 3000ms));
      if (error == 0) return address.endpoint().host;
      reason = std::generic_category().message(error);
    }
    if (Clock::now() >= deadline)
      throw CommError(
          fmt::format("cannot reach {} within {}: {}", endpoint.text(), seconds_text(timeout), reason));
    std::this_thread::sleep_for(pause);
    shm::check_interrupt();
  }
}

std::optional<std::string> address_towards(const std::string& host) {
  constexpr uint16_t kAnyPort = 9;
  for (const Address& target : resolve({host, kAnyPort})) {
    const Descriptor socket = target.open(SOCK_DGRAM);
    if (connect(socket.get(), target.get(), target.size) == 0) return local_end(socket).host;
  }
  return std::nullopt;
}

std::optional<std::string> interface_towards(const std::string& address) {
  const auto names = interfaces();
  const auto found = names.find(address_towards(address).value_or(""));
  return found == names.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace lockstep::cluster
