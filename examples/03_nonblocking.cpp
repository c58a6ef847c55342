// recv waits for its message. irecv returns at once, and the message arrives while the rank does other work.

#include <lockstep/lockstep.h>

#include <iostream>

int main() {
  lockstep::spawn(2, [](const lockstep::Group& world) {
    if (world.rank() == 0) {
      world.send(torch::full({1}, 1.0), 1);
      world.barrier();
      world.isend(torch::full({1}, 2.0), 1).wait();
      return;
    }
    const torch::Tensor value = torch::zeros({1});
    world.recv(value, 0);
    std::cout << "after recv: " << value.item<float>() << '\n';

    const lockstep::Work work = world.irecv(value, 0);
    std::cout << "after irecv: " << (work.is_completed() ? "complete" : "pending") << '\n';
    world.barrier();  // Rank 0 sends only after this.
    work.wait();
    std::cout << "after wait: " << value.item<float>() << '\n';
  });
}
