// A pipeline of two stages, each of them sharded over two ranks. The stages are balanced by measured cost, so
// the wide layers at the end get a stage to themselves.

#include <lockstep/lockstep.h>

#include <cstdio>

namespace nn = torch::nn;

int main() {
  lockstep::spawn(4, [](const lockstep::Group& world) {
    torch::manual_seed(0);
    const torch::Tensor x = torch::linspace(-2, 2, 64).unsqueeze(1);
    const lockstep::data::Dataset data(x, x.sin());
    const nn::Sequential net(nn::Linear(1, 16), nn::Tanh(), nn::Linear(16, 64), nn::Tanh(),
                             nn::Linear(64, 64), nn::Linear(64, 1));

    const lockstep::Mesh mesh(world, {.stages = 2, .shards = 2});
    const std::vector<int> split = lockstep::balance(lockstep::measure(net, x.narrow(0, 0, 8)), 2);
    const lockstep::Pipeline model(mesh, net, {.split = split, .micro_batches = 4});
    lockstep::optim::Adam optimizer(net->parameters(), {.lr = 0.01});
    lockstep::TrainStep step(world, model, optimizer, lockstep::mse_loss);
    const lockstep::Loader loader(mesh, data, {.batch_size = 32});
    for (int epoch = 0; epoch < 60; ++epoch) {
      for (const auto& [inputs, targets] : loader) step(inputs, targets);
    }

    const double loss = lockstep::evaluate(world, model, data, lockstep::mse_loss).loss;
    if (world.rank() == 0) std::printf("stages of %d and %d parts, loss %.1f\n", split[0], split[1], loss);
  });
}
