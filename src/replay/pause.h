#pragma once

namespace lockstep::replay {

class Recorder;

/// Runs what this thread has deferred, and defers nothing while it lives. Outside a Player it does nothing.
class Pause {
 public:
  Pause();
  Pause(const Pause&) = delete;
  ~Pause();

 private:
  Recorder* recorder_;
};

}  // namespace lockstep::replay
