#pragma once

#include "lockstep/model.h"

// Plain torch::nn modules, with the names and initial distributions of their twins in
// bench/peers/workloads.py. Each draws its weights from the default generator.
namespace lockstep::cli {

Model mnist_cnn(int64_t classes);
Model mnist_bn(int64_t classes);
Model mnist_mlp(int64_t classes);
Model toy(int64_t outputs);

Model resnet18(int64_t classes);
Model resnet34(int64_t classes);
Model resnet50(int64_t classes);

inline constexpr int64_t kGptContext = 128;
Model gpt(int64_t vocabulary);

}  // namespace lockstep::cli
