#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "lockstep/error.h"
#include "support/descriptor.h"

/// Finding hosts. A "host" is a name or an address; an "address" is always in digits.
namespace lockstep::cluster {

inline constexpr auto kLoopback = "127.0.0.1";
inline constexpr auto kEveryAddress = "0.0.0.0";

struct Endpoint {
  std::string host;
  uint16_t port = 0;

  std::string text() const;
};

/// Reads "host", "host:port" or "[v6 address]:port". An error names `what`.
Endpoint parse_endpoint(std::string_view text, std::string_view what, uint16_t default_port);

std::string host_name();
bool is_loopback(const std::string& address);

/// The address on which to listen so as to be reached as `host`, or nothing if `host` is another machine.
///
/// Many systems map their own name to loopback, or to nothing, while their peers know it by a real address.
/// Which one cannot be known here, so for such a name the answer is kEveryAddress.
std::optional<std::string> own_address(const std::string& host);

struct PortTaken : InputError {
  using InputError::InputError;
};

struct Listener {
  Descriptor socket;
  /// Where this host reaches it.
  Endpoint endpoint;
};

/// Port 0 takes any free one.
Listener listen_on(const std::string& address, uint16_t port);

/// Tries until `endpoint` accepts a connection, and returns the address that did. Throws a CommError if none
/// has within `timeout`.
std::string reach(const Endpoint& endpoint, std::chrono::milliseconds timeout);

/// The address from which this host talks to `host`. Sends nothing.
std::optional<std::string> address_towards(const std::string& host);

/// The network interface from which this host talks to `address`, or that has it. Sends nothing.
std::optional<std::string> interface_towards(const std::string& address);

}  // namespace lockstep::cluster
