#include "lockstep/replayer.h"

#include "replay/player.h"

namespace lockstep {

Replayer::Replayer() : player_(std::make_unique<replay::Player>()) {}
Replayer::Replayer(Replayer&&) noexcept = default;
Replayer& Replayer::operator=(Replayer&&) noexcept = default;
Replayer::~Replayer() = default;

void Replayer::operator()(const std::function<void()>& body) { player_->run(body); }

const ReplayStatus& Replayer::status() const { return player_->status(); }

}  // namespace lockstep
