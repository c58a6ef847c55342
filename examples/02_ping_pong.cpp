// Two ranks pass a counter back and forth.

#include <lockstep/lockstep.h>

#include <iostream>

int main() {
  lockstep::spawn(2, [](const lockstep::Group& world) {
    const int other = 1 - world.rank();
    const torch::Tensor ball = torch::zeros({}, torch::kInt);
    for (int turn = 0; turn < 6; ++turn) {
      if (turn % 2 == world.rank()) {
        world.send(ball.add_(1), other);
      } else {
        world.recv(ball, other);
        std::cout << "rank " << world.rank() << " got " << ball.item<int>() << '\n' << std::flush;
      }
    }
  });
}
