// Ranks print in order, with a barrier between turns.

#include <lockstep/lockstep.h>

#include <iostream>

int main() {
  lockstep::spawn(4, [](const lockstep::Group& world) {
    for (int turn = 0; turn < world.size(); ++turn) {
      if (turn == world.rank()) std::cout << "hello from rank " << turn << '\n' << std::flush;
      world.barrier();
    }
  });
}
