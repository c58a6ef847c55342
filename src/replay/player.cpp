#include "replay/player.h"

namespace lockstep::replay {

class Player::Impl {};

Player::Player() = default;
Player::~Player() = default;
void Player::run(const std::function<void()>& body) { body(); }

Pause::Pause() = default;
Pause::~Pause() = default;

}  // namespace lockstep::replay
