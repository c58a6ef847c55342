// DistributedDataParallel does the broadcast and the averaging. One rank has samples of y = 2x and the other
// of y = 4x, so together they arrive at y = 3x.

#include <lockstep/lockstep.h>

#include <cstdio>

int main() {
  lockstep::spawn(2, [](const lockstep::Group& world) {
    torch::nn::Linear line(torch::nn::LinearOptions(1, 1).bias(false));
    const lockstep::DistributedDataParallel ddp(world, line);
    torch::optim::Adam adam(line->parameters(), 0.1);
    const torch::Tensor x = torch::linspace(-1, 1, 32).unsqueeze(1), y = x * (2 + 2 * world.rank());
    for (int step = 0; step < 300; ++step) {
      adam.zero_grad();
      torch::mse_loss(line(x), y).backward();
      adam.step();
    }
    std::printf("y = %.2fx\n", line->weight.item<float>());
  });
}
