#pragma once

#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "cluster/network.h"

namespace lockstep::launch {

/// Connects to the store at an address that accepts connections. Throws a CommError if what listens there
/// does not answer as a store within `timeout`.
c10::intrusive_ptr<c10d::TCPStore> connect_tcp_store(const cluster::Endpoint& endpoint,
                                                     std::chrono::milliseconds timeout);

/// An exception's message, without the stack trace that LibTorch adds.
std::string message_of(const std::exception& error);

}  // namespace lockstep::launch
