#pragma once

#include <chrono>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "cluster/network.h"

namespace lockstep::launch {

/// A connection to c10d's TCPStore, behind an interface that needs no LibTorch. A call throws a CommError if
/// the connection breaks, but blocks for as long as the other end is silent.
class Store {
 public:
  virtual ~Store() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual void append(const std::string& key, const std::string& value) = 0;
  /// Waits for keys that are not there yet.
  virtual std::vector<std::string> get(const std::vector<std::string>& keys) = 0;
};

/// The launcher's only use of LibTorch: a library of its own, which `lockstep run` loads once workers run.
class TorchModule {
 public:
  virtual ~TorchModule() = default;

  /// Serves a new, empty store on `listener` for as long as the result lives. Clients may connect before.
  virtual std::unique_ptr<Store> serve(const cluster::Listener& listener) const = 0;
  virtual std::unique_ptr<Store> connect(const cluster::Endpoint& endpoint,
                                         std::chrono::milliseconds timeout) const = 0;
  /// Keeps c10d's warnings, which repeat our errors with stack traces, out of this process's output.
  virtual void silence() const = 0;

  /// A version is empty if this LibTorch was built without that library.
  struct Versions {
    std::string torch, cuda, nccl;
  };
  virtual Versions versions() const = 0;
};

/// For code that links the module.
extern "C" const TorchModule* lockstep_torch_module();

/// For code that does not: loads it, and silences it.
const TorchModule& load_torch_module();

/// Serves a store without making its owner wait for LibTorch to load. Clients wait in the listener's backlog.
class StoreServer {
 public:
  void start(std::shared_ptr<const cluster::Listener> listener);
  /// Returns once the listener's connections are no longer accepted.
  void stop();
  /// Throws if the store has failed to start.
  void check();

 private:
  std::future<std::unique_ptr<Store>> starting_;
  std::unique_ptr<Store> store_;
};

}  // namespace lockstep::launch
