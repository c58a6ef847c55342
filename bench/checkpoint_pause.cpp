// Times checkpoints of a model with the tensors of a weights file, under AdamW. bench/checkpoint.py runs it.
//
//     checkpoint_pause WEIGHTS FOLDER RANKS

#include <fmt/format.h>

#include <chrono>

#include "lockstep/lockstep.h"

namespace {

constexpr int kSaves = 6;

// The slowest rank's time.
double milliseconds_of(const lockstep::Group& world, const std::function<void()>& call) {
  world.barrier();
  const auto start = std::chrono::steady_clock::now();
  call();
  const std::chrono::duration<double, std::milli> own = std::chrono::steady_clock::now() - start;
  const at::Tensor slowest = at::scalar_tensor(own.count(), at::kDouble);
  world.all_reduce(slowest, lockstep::ReduceOp::Max);
  return slowest.item<double>();
}

void measure(const lockstep::Group& world, const char* weights, const char* folder) {
  torch::nn::Module model;
  for (auto [name, tensor] : lockstep::read_safetensors(weights)) {
    std::ranges::replace(name, '.', '/');
    const bool is_buffer = !tensor.is_floating_point() || name.find("running_") != std::string::npos;
    is_buffer ? model.register_buffer(name, tensor) : model.register_parameter(name, tensor);
  }
  lockstep::optim::AdamW optimizer(model.parameters());
  lockstep::TrainStep step(world, model, optimizer);
  lockstep::Checkpointer checkpoints(world, folder, {.model = model, .optimizers = {&optimizer}});
  for (int i = 0; i < kSaves; ++i) {
    step(1, [&] {
      at::Tensor loss = at::zeros({});
      for (const at::Tensor& parameter : model.parameters()) loss = loss + parameter.square().sum();
      return loss;
    });
    const double pause = milliseconds_of(world, [&] { checkpoints.save(i); });
    const double rest = milliseconds_of(world, [&] { checkpoints.wait(); });
    if (world.rank() == 0) fmt::print("{} {}\n", pause, pause + rest);
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  lockstep::spawn(std::stoi(argv[3]),
                  [&](const lockstep::Group& world) { measure(world, argv[1], argv[2]); });
}
