#pragma once

#include <functional>
#include <memory>

#include "lockstep/replay_status.h"

namespace lockstep {

namespace replay {
class Player;
}

/// Replay for code other than a training step, such as inference. It keeps the programs that it has compiled.
class Replayer {
 public:
  Replayer();
  Replayer(Replayer&&) noexcept;
  Replayer& operator=(Replayer&&) noexcept;
  ~Replayer();

  /// Records `body`, and runs its operations as one program. Every tensor that it leaves then has its values.
  /// If `body` reaches a tensor's memory directly, it is stopped and called again, eagerly.
  void operator()(const std::function<void()>& body);

  const ReplayStatus& status() const;

 private:
  std::unique_ptr<replay::Player> player_;
};

}  // namespace lockstep
