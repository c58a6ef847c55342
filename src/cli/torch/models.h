#pragma once

#include "lockstep/model.h"

// Plain torch::nn modules, with the names and initial distributions of their twins in
// bench/peers/workloads.py. Each draws its weights from the default generator, and has parts.
namespace lockstep::cli {

struct Recipe {
  /// Or outputs, or tokens of the vocabulary.
  int64_t classes = 0;
  /// Called with each of a GPT's blocks as soon as it has its weights.
  std::function<void(const Model& block)> on_block;
};

Model mnist_cnn(const Recipe& recipe);
Model mnist_bn(const Recipe& recipe);
Model mnist_mlp(const Recipe& recipe);
Model toy(const Recipe& recipe);

Model resnet18(const Recipe& recipe);
Model resnet34(const Recipe& recipe);
Model resnet50(const Recipe& recipe);

inline constexpr int64_t kGptContext = 128;
Model gpt(const Recipe& recipe);
Model gpt_medium(const Recipe& recipe);

}  // namespace lockstep::cli
