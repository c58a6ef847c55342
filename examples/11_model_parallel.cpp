// ResNet-18 in four parts, each on a device of its own rank's, and DistributedDataParallel over two such
// ranks. The activations move by themselves. Here every device is the CPU.

#include <lockstep/lockstep.h>

#include <cstdio>

namespace nn = torch::nn;

nn::Conv2d conv(int in, int out, int kernel, int stride = 1) {
  return nn::Conv2d(nn::Conv2dOptions(in, out, kernel).stride(stride).padding(kernel / 2).bias(false));
}

struct Block : nn::Module {
  Block(int in, int out)
      : path(conv(in, out, 3, out / in), nn::BatchNorm2d(out), nn::ReLU(), conv(out, out, 3),
             nn::BatchNorm2d(out)),
        skip(in == out ? nn::Sequential(nn::Identity())
                       : nn::Sequential(conv(in, out, 1, 2), nn::BatchNorm2d(out))) {
    register_module("path", path);
    register_module("skip", skip);
  }

  torch::Tensor forward(const torch::Tensor& x) { return (path->forward(x) + skip->forward(x)).relu(); }

  nn::Sequential path, skip;
};

struct ResNet18 : nn::Module {
  std::vector<lockstep::Part> parts() const {
    return {lockstep::Part(stem), lockstep::Part(layers_1_2), lockstep::Part(layers_3_4),
            lockstep::Part(head)};
  }

  static nn::Sequential two_layers(int in, int width) {
    return nn::Sequential(Block(in, width), Block(width, width), Block(width, 2 * width),
                          Block(2 * width, 2 * width));
  }

  nn::Sequential stem =
      register_module("stem", nn::Sequential(conv(3, 64, 7, 2), nn::BatchNorm2d(64), nn::ReLU(),
                                             nn::MaxPool2d(nn::MaxPool2dOptions(3).stride(2).padding(1))));
  nn::Sequential layers_1_2 = register_module("layers_1_2", two_layers(64, 64));
  nn::Sequential layers_3_4 = register_module("layers_3_4", two_layers(128, 256));
  nn::Sequential head =
      register_module("head", nn::Sequential(nn::AdaptiveAvgPool2d(1), nn::Flatten(), nn::Linear(512, 10)));
};

int main() {
  lockstep::spawn(2, [](const lockstep::Group& world) {
    torch::manual_seed(0);
    ResNet18 net;
    const torch::Device first = torch::kCPU, second = torch::kCPU;
    const lockstep::Model model = lockstep::model_parallel(net, {first, first, second, second});
    const lockstep::DistributedDataParallel ddp(world, model);
    lockstep::optim::SGD sgd(net.parameters(), {.lr = 0.01});
    const torch::Tensor images = torch::randn({4, 3, 32, 32}), labels = torch::arange(4) + 4 * world.rank();
    torch::Tensor logits;
    for (int step = 0; step < 5; ++step) {
      sgd.zero_grad();
      logits = model.forward(images);
      lockstep::cross_entropy(logits, labels).backward();
      sgd.step();
    }
    std::printf("%ld of 4 right\n", logits.argmax(1).eq(labels).sum().item<int64_t>());
  });
}
