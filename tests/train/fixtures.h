#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <filesystem>

#include "lockstep/lockstep.h"
#include "support/ranks.h"

namespace lockstep::testing {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

/// Weights from `seed`, in float64 unless told, so that rounding cannot hide a small mistake.
inline torch::nn::Sequential mlp(int seed = 0, at::ScalarType dtype = at::kDouble) {
  torch::manual_seed(seed);
  torch::nn::Sequential model(torch::nn::Linear(5, 37), torch::nn::Tanh(), torch::nn::Linear(37, 3));
  model->to(dtype);
  return model;
}

/// Two heads on one trunk, each used or not.
struct Branches : torch::nn::Module {
  Branches() { to(at::kDouble); }

  at::Tensor run(const at::Tensor& x, bool use_left) { return (use_left ? left : right)(trunk(x).tanh()); }

  torch::nn::Linear trunk = (torch::manual_seed(0), register_module("trunk", torch::nn::Linear(5, 5)));
  torch::nn::Linear left = register_module("left", torch::nn::Linear(5, 3));
  torch::nn::Linear right = register_module("right", torch::nn::Linear(5, 3));
  torch::nn::Linear idle = register_module("idle", torch::nn::Linear(5, 3));
};

/// The same on every rank, and drawn without touching the default generator.
inline data::Batch samples(int64_t count, int seed, at::ScalarType dtype = at::kDouble) {
  const auto generator = at::detail::createCPUGenerator(seed);
  const at::Tensor inputs = at::randn({count, 5}, generator, dtype);
  return {inputs, at::randint(3, {count}, generator, at::kLong)};
}

/// This rank's share.
inline data::Batch share(const Group& world, const data::Batch& all) {
  return {all.inputs.tensor_split(world.size())[world.rank()],
          all.targets.tensor_split(world.size())[world.rank()]};
}

inline at::Tensor loss_on(torch::nn::Sequential& model, const data::Batch& batch) {
  return torch::nn::functional::cross_entropy(model->forward(batch.inputs), batch.targets);
}

inline at::Tensor flat(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> rows;
  rows.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) rows.push_back(tensor.detach().flatten().to(at::kDouble));
  return at::cat(rows);
}

inline at::Tensor weights(const torch::nn::Module& model) { return flat(model.parameters()); }

inline at::Tensor gradients(const torch::nn::Module& model) {
  std::vector<at::Tensor> all;
  for (const at::Tensor& parameter : model.parameters()) {
    if (parameter.grad().defined()) all.push_back(parameter.grad());
  }
  return flat(all);
}

inline double distance(const at::Tensor& a, const at::Tensor& b) {
  return (a - b).abs().max().item<double>();
}

inline bool same_on_all_ranks(const Group& world, const at::Tensor& tensor) {
  const at::Tensor first = tensor.clone();
  world.broadcast(first);
  return first.equal(tensor);
}

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = std::filesystem::temp_directory_path() / "lockstep-XXXXXX";
    path = mkdtemp(name.data());
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  ~TemporaryFolder() { std::filesystem::remove_all(path); }

  std::filesystem::path path;
};

}  // namespace lockstep::testing
