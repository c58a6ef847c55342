// DataParallel needs no ranks: one process divides each batch among devices. Here both are the CPU.

#include <lockstep/lockstep.h>

#include <cstdio>

int main() {
  torch::nn::Linear line(1, 1);
  const lockstep::DataParallel parallel(line, {torch::kCPU, torch::kCPU});
  torch::optim::SGD sgd(line->parameters(), 0.3);
  const torch::Tensor x = torch::linspace(-1, 1, 32).unsqueeze(1), y = 3 * x + 2;
  for (int step = 0; step < 100; ++step) {
    sgd.zero_grad();
    torch::mse_loss(parallel(x), y).backward();
    sgd.step();
  }
  std::printf("y = %.2fx + %.2f\n", line->weight.item<float>(), line->bias.item<float>());
}
