// Four ranks train a model that none of them ever holds. Each layer is spread as soon as it is built, and is
// a unit: it has its whole weights only while it runs.

#include <lockstep/lockstep.h>

#include <cstdio>

namespace nn = torch::nn;

struct Net : nn::Module {
  explicit Net(const lockstep::Group& world) {
    for (int i = 0; i < 4; ++i) {
      const lockstep::Unit layer(nn::Sequential(nn::Linear(64, 64), nn::Tanh()));
      lockstep::spread(world, layer);
      layers.push_back(register_module("layer" + std::to_string(i), layer));
    }
  }

  torch::Tensor forward(torch::Tensor x) {
    for (lockstep::Unit& layer : layers) x = x + layer(x);
    return x;
  }

  std::vector<lockstep::Unit> layers;
};

int main() {
  lockstep::spawn(4, [](const lockstep::Group& world) {
    torch::manual_seed(0);
    const torch::Tensor x = torch::randn({32, 64});
    const lockstep::data::Dataset data(x, x / 2);
    Net net(world);
    const lockstep::FullyShardedDataParallel model(world, net);
    lockstep::optim::AdamW optimizer(net.parameters(), {.lr = 0.01});
    lockstep::TrainStep step(world, model, optimizer, lockstep::mse_loss);
    const lockstep::Loader loader(world, data, {.batch_size = 8});
    for (int epoch = 0; epoch < 100; ++epoch) {
      for (const auto& [inputs, targets] : loader) step(inputs, targets);
    }

    const double loss = lockstep::evaluate(world, model, data, lockstep::mse_loss).loss;
    int64_t held = 0;
    for (const torch::Tensor& piece : net.parameters()) held += piece.numel();
    if (world.rank() == 0) std::printf("loss %.1f, with %ld of %d weights here\n", loss, held, 4 * 65 * 64);
  });
}
