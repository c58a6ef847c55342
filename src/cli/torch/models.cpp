#include "models.h"

#include <fmt/format.h>
#include <torch/torch.h>

namespace lockstep::cli {
namespace {

using namespace torch::nn;
using at::Tensor;

// The layout of the loader's images, and the faster one for convolutions.
Model channels_last(const Model& model) {
  for (const auto& [name, parameter] : model.parameters()) {
    if (parameter.dim() == 4) parameter.set_data(parameter.detach().to(at::MemoryFormat::ChannelsLast));
  }
  return model;
}

// A convolution and its batch norm, which it registers with their owner under torchvision's names.
class ConvNorm {
 public:
  struct Shape {
    int64_t in, out, kernel, stride = 1;
  };

  ConvNorm(Module& owner, const std::string& conv_name, const std::string& norm_name, Shape shape)
      : conv_(owner.register_module(conv_name, Conv2d(Conv2dOptions(shape.in, shape.out, shape.kernel)
                                                          .stride(shape.stride)
                                                          .padding(shape.kernel / 2)
                                                          .bias(false)))),
        norm_(owner.register_module(norm_name, BatchNorm2d(shape.out))) {
    init::kaiming_normal_(conv_->weight, 0, torch::kFanOut, torch::kReLU);
  }

  Tensor operator()(const Tensor& input) {
    const Tensor x = conv_(input);
    if (x.numel() > x.size(1)) return norm_(x);
    // An epoch's last step can leave a rank one sample, and a 1 x 1 map of it has no statistics.
    return functional::batch_norm(x, norm_->running_mean.clone(), norm_->running_var.clone(),
                                  functional::BatchNormFuncOptions().weight(norm_->weight).bias(norm_->bias));
  }

  std::vector<Model> modules() const { return {conv_, norm_}; }

 private:
  Conv2d conv_;
  BatchNorm2d norm_;
};

class Residual : public Module {
 public:
  explicit Residual(const std::vector<ConvNorm::Shape>& shapes) {
    int64_t stride = 1;
    for (const ConvNorm::Shape& shape : shapes) {
      const size_t number = path_.size() + 1;
      path_.emplace_back(*this, fmt::format("conv{}", number), fmt::format("bn{}", number), shape);
      stride *= shape.stride;
    }
    if (const int64_t in = shapes.front().in, out = shapes.back().out; stride > 1 || in != out)
      downsample_.emplace(*register_module("downsample", std::make_shared<Module>()), "0", "1",
                          ConvNorm::Shape{in, out, 1, stride});
  }

  Tensor forward(const Tensor& input) {
    Tensor x = path_[0](input);
    for (size_t i = 1; i < path_.size(); ++i) x = path_[i](x.relu_());
    return x.add_(downsample_ ? (*downsample_)(input) : input).relu_();
  }

 private:
  std::vector<ConvNorm> path_;
  std::optional<ConvNorm> downsample_;
};

enum class Block { Basic, Bottleneck };

class ResNet : public Module {
 public:
  ResNet(Block block, const std::vector<int>& depths, int64_t classes) {
    int64_t in = 64, width = 64;
    for (const int depth : depths) {
      Sequential layer;
      for (int i = 0; i < depth; ++i) {
        const int64_t stride = i == 0 && !layers_.empty() ? 2 : 1;
        using Shapes = std::vector<ConvNorm::Shape>;
        const Shapes shapes = block == Block::Basic
                                  ? Shapes{{in, width, 3, stride}, {width, width, 3}}
                                  : Shapes{{in, width, 1}, {width, width, 3, stride}, {width, 4 * width, 1}};
        layer->push_back(std::make_shared<Residual>(shapes));
        in = shapes.back().out;
      }
      layers_.push_back(register_module(fmt::format("layer{}", layers_.size() + 1), layer));
      width *= 2;
    }
    fc_ = register_module("fc", Linear(in, classes));
  }

  Tensor forward(const Tensor& images) {
    Tensor x = stem(images);
    for (Sequential& layer : layers_) x = layer->forward(x);
    return head(x);
  }

  std::vector<Part> parts() {
    std::vector<Part> all = {Part(std::bind_front(&ResNet::stem, this), stem_.modules())};
    for (const Sequential& layer : layers_) std::ranges::move(Model(layer).parts(), std::back_inserter(all));
    all.push_back(Part(std::bind_front(&ResNet::head, this), {fc_}));
    return all;
  }

 private:
  Tensor stem(const Tensor& images) { return at::max_pool2d(stem_(images).relu_(), 3, 2, 1); }
  Tensor head(const Tensor& x) { return fc_(x.mean({2, 3})); }

  ConvNorm stem_{*this, "conv1", "bn1", {3, 64, 7, 2}};
  std::vector<Sequential> layers_;
  Linear fc_ = nullptr;
};

Model resnet(Block block, const std::vector<int>& depths, int64_t classes) {
  return channels_last(std::make_shared<ResNet>(block, depths, classes));
}

constexpr int64_t kHeadWidth = 64;

LayerNorm layer_norm(int64_t width) { return LayerNorm(LayerNormOptions({width})); }

class TransformerBlock : public Module {
 public:
  explicit TransformerBlock(int64_t width) : width_(width) {}

  Tensor forward(const Tensor& input) {
    const auto qkv =
        qkv_(norm_(input)).unflatten(-1, {3, width_ / kHeadWidth, -1}).permute({2, 0, 3, 1, 4}).unbind();
    const Tensor mixed = at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, 0, /*is_causal=*/true);
    const Tensor x = input + out_(mixed.transpose(1, 2).flatten(2));
    return x + mlp_->forward(x);
  }

 private:
  static Sequential mlp(int64_t width) {
    const Linear wider(width, 4 * width);  // arguments would draw their weights in no fixed order
    return Sequential(layer_norm(width), wider, GELU(), Linear(4 * width, width));
  }

  int64_t width_;
  LayerNorm norm_ = register_module("norm", layer_norm(width_));
  Linear qkv_ = register_module("qkv", Linear(width_, 3 * width_));
  Linear out_ = register_module("out", Linear(width_, width_));
  Sequential mlp_ = register_module("mlp", mlp(width_));
};

class Gpt : public Module {
 public:
  Gpt(const Recipe& recipe, int64_t width, int layers)
      : width_(width), tokens_(register_module("tokens", Embedding(recipe.classes, width))) {
    for (int i = 0; i < layers; ++i) {
      const auto block = std::make_shared<TransformerBlock>(width);
      if (recipe.on_block) recipe.on_block(block);
      blocks_->push_back(block);
    }
    init::normal_(tokens_->weight, 0, 0.02);
  }

  Tensor forward(const Tensor& tokens) { return head(blocks_->forward(embed(tokens))); }

  std::vector<Part> parts() {
    std::vector<Part> all = {Part(std::bind_front(&Gpt::embed, this), {tokens_}, {positions_})};
    std::ranges::move(Model(blocks_).parts(), std::back_inserter(all));
    all.push_back(Part(std::bind_front(&Gpt::head, this), {norm_, tokens_}));
    return all;
  }

 private:
  Tensor embed(const Tensor& tokens) { return tokens_(tokens) + positions_; }
  Tensor head(const Tensor& x) { return at::linear(norm_(x), tokens_->weight); }

  int64_t width_;
  Embedding tokens_;
  Tensor positions_ = register_parameter("positions", 0.02 * torch::randn({kGptContext, width_}));
  Sequential blocks_ = register_module("blocks", Sequential());
  LayerNorm norm_ = register_module("norm", layer_norm(width_));
};

}  // namespace

Model mnist_cnn(const Recipe& recipe) {
  return channels_last(Sequential(Conv2d(1, 32, 3), ReLU(), Conv2d(32, 32, 3), ReLU(), MaxPool2d(2),
                                  Dropout(0.25), Flatten(), Linear(4608, 128), ReLU(), Dropout(0.5),
                                  Linear(128, recipe.classes)));
}

Model mnist_bn(const Recipe& recipe) {
  return channels_last(Sequential(Conv2d(1, 16, 3), BatchNorm2d(16), ReLU(), Conv2d(16, 32, 3),
                                  BatchNorm2d(32), ReLU(), Flatten(), Linear(18432, recipe.classes)));
}

Model mnist_mlp(const Recipe& recipe) {
  return Sequential(Flatten(), Linear(784, 128), ReLU(), Linear(128, recipe.classes));
}

Model toy(const Recipe& recipe) { return Sequential(Linear(10, 10), ReLU(), Linear(10, recipe.classes)); }

Model resnet18(const Recipe& recipe) { return resnet(Block::Basic, {2, 2, 2, 2}, recipe.classes); }
Model resnet34(const Recipe& recipe) { return resnet(Block::Basic, {3, 4, 6, 3}, recipe.classes); }
Model resnet50(const Recipe& recipe) { return resnet(Block::Bottleneck, {3, 4, 6, 3}, recipe.classes); }

Model gpt(const Recipe& recipe) { return std::make_shared<Gpt>(recipe, 384, 6); }
Model gpt_medium(const Recipe& recipe) { return std::make_shared<Gpt>(recipe, 1024, 24); }

}  // namespace lockstep::cli
