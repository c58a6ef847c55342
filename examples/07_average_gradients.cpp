// Data-parallel training by hand: equal weights at the start, and gradients averaged in every step. The ranks
// fit y = 3x + 2, each on its own samples.

#include <lockstep/lockstep.h>

#include <cstdio>

int main() {
  lockstep::spawn(2, [](const lockstep::Group& world) {
    torch::manual_seed(world.rank());
    torch::nn::Linear model(1, 1);
    for (const torch::Tensor& parameter : model->parameters()) world.broadcast(parameter);

    torch::optim::SGD optimizer(model->parameters(), 0.1);
    for (int step = 0; step < 100; ++step) {
      const torch::Tensor x = torch::randn({16, 1});
      optimizer.zero_grad();
      torch::mse_loss(model(x), 3 * x + 2).backward();
      for (const torch::Tensor& parameter : model->parameters()) {
        world.all_reduce(parameter.grad(), lockstep::ReduceOp::Avg);
      }
      optimizer.step();
    }
    std::printf("y = %.2fx + %.2f\n", model->weight.item<float>(), model->bias.item<float>());
  });
}
