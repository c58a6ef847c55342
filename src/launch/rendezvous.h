#pragma once

#include <memory>

#include "launch/config.h"

namespace lockstep::launch {

/// A host's line to its job's coordinator, and the keeper of the stores that its workers meet in.
class Rendezvous {
 public:
  /// Takes the store's port at once, if this host is to serve it. Never waits for another host.
  static std::unique_ptr<Rendezvous> open(const RunConfig& config);

  virtual ~Rendezvous() = default;

  /// Publishes `status`, and returns the latest plan, if there is one yet. Never blocks. Throws a CommError
  /// if the store cannot be reached or has been lost.
  virtual std::optional<Plan> exchange(const Status& status) = 0;
  /// Readable when exchange() has something new. Negative if only a new status brings a new plan.
  virtual int wake_fd() const { return -1; }
  /// Whether a host that has published that it is gone may exit.
  virtual bool may_leave() const { return true; }
  virtual bool serves_store() const { return true; }

  /// Where the workers of `plan` meet. If that is here, the last round's store and its keys are gone.
  virtual cluster::Endpoint prepare_store(const Plan& plan) = 0;
  /// Serves that store, if it is here. Workers need not wait for it.
  virtual void serve_store() = 0;
};

}  // namespace lockstep::launch
