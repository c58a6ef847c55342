#include "workloads.h"

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/torch.h>

namespace lockstep::cli {
namespace {

using namespace torch::nn;
namespace fs = std::filesystem;

// The layout of the loader's images, and the faster one for convolutions.
Model channels_last(const Sequential& model) {
  for (at::Tensor& parameter : model->parameters()) {
    if (parameter.dim() == 4) parameter.set_data(parameter.detach().to(at::MemoryFormat::ChannelsLast));
  }
  return model;
}

Model mnist_cnn() {
  return channels_last(Sequential(Conv2d(1, 32, 3), ReLU(), Conv2d(32, 32, 3), ReLU(), MaxPool2d(2),
                                  Dropout(0.25), Flatten(), Linear(4608, 128), ReLU(), Dropout(0.5),
                                  Linear(128, 10)));
}

Model mnist_bn() {
  return channels_last(Sequential(Conv2d(1, 16, 3), BatchNorm2d(16), ReLU(), Conv2d(16, 32, 3),
                                  BatchNorm2d(32), ReLU(), Flatten(), Linear(18432, 10)));
}

Model mnist_mlp() { return Sequential(Flatten(), Linear(784, 128), ReLU(), Linear(128, 10)); }

Model toy() { return Sequential(Linear(10, 10), ReLU(), Linear(10, 5)); }

auto mnist(const data::Normalization& normalization = {}) {
  return [=](const fs::path& folder) {
    if (folder.empty()) throw InputError("this model needs --data, with a data set in MNIST's format");
    data::Splits splits = data::open(folder, {.normalization = normalization, .classes = 10});
    if (splits.shape != std::vector<int64_t>{1, 28, 28}) {
      throw InputError(fmt::format("{} has images of {} x {} pixels, but this model takes 28 x 28",
                                   folder.string(), splits.shape[1], splits.shape[2]));
    }
    return splits;
  };
}

data::Splits random_regression(const fs::path& /*folder*/) {
  const at::Generator generator = at::detail::createCPUGenerator(1);
  const auto draw = [&](int64_t count) {
    const at::Tensor inputs = at::randn({count, 1000, 10}, generator);
    return data::Dataset(inputs, at::randn({count, 1000, 5}, generator));
  };
  return {.train = draw(10'000), .valid = draw(500)};
}

const std::vector<Workload>& workloads() {
  static const std::vector<Workload> all = {
      {"mnist-cnn", mnist_cnn, mnist({{0.1307}, {0.3081}}), "mnist", 16, 0.01, 0.5},
      {"mnist-bn", mnist_bn, mnist(), "mnist", 512, 1e-4},
      {"mnist-mlp", mnist_mlp, mnist(), "mnist", 64, 1e-3},
      {"toy", toy, random_regression, "", 100, 1e-3, 0, lockstep::mse_loss},
  };
  return all;
}

}  // namespace

const Workload& workload_named(const std::string& name) {
  const auto found = std::ranges::find(workloads(), name, &Workload::name);
  if (found != workloads().end()) return *found;
  throw InputError(fmt::format("there is no model {:?}: choose one of {}", name, workload_names()));
}

Model Task::build() const { return workload.build(); }

std::unique_ptr<optim::Optimizer> Task::optimizer(const Model& model) const {
  std::vector<at::Tensor> tensors;
  for (const auto& [name, tensor] : model.parameters()) tensors.push_back(tensor);
  return std::make_unique<optim::SGD>(tensors,
                                      optim::SGDOptions{.lr = workload.lr, .momentum = workload.momentum});
}

Task prepare(const TrainFlags& flags) {
  Workload workload = workload_named(flags.model);
  workload.batch_size = flags.batch_size.value_or(workload.batch_size);
  workload.lr = flags.lr.value_or(workload.lr);
  return {workload, workload.open(flags.data), {{"model", workload.name}}};
}

std::string workload_names() {
  std::vector<std::string> names;
  for (const Workload& workload : workloads()) names.push_back(workload.name);
  return fmt::to_string(fmt::join(names, ", "));
}

}  // namespace lockstep::cli
