#pragma once

#include "train/fixtures.h"

namespace lockstep::testing {

namespace nn = torch::nn;

/// A small GPT, whose embedding is also its head.
struct Gpt : nn::Module {
  static constexpr int64_t kVocabulary = 23, kWidth = 12, kContext = 7;

  struct Block : nn::Module {
    at::Tensor forward(const at::Tensor& input) {
      const auto qkv = project(norm(input)).unflatten(-1, {3, 2, -1}).permute({2, 0, 3, 1, 4}).unbind();
      const at::Tensor mixed = at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, 0, true);
      return input + out(at::gelu(mixed.transpose(1, 2).flatten(2)));
    }

    nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({kWidth})));
    nn::Linear project = register_module("project", nn::Linear(kWidth, 3 * kWidth));
    nn::Linear out = register_module("out", nn::Linear(kWidth, kWidth));
  };

  Gpt() {
    for (int i = 0; i < 3; ++i) blocks->push_back(std::make_shared<Block>());
  }

  at::Tensor embed(const at::Tensor& x) { return tokens(x) + positions.narrow(0, 0, x.size(1)); }
  at::Tensor head(const at::Tensor& x) { return at::linear(x, tokens->weight).transpose(1, 2); }
  at::Tensor forward(const at::Tensor& x) { return head(blocks->forward(embed(x))); }

  std::vector<Part> parts() {
    std::vector<Part> all = Model(blocks).parts();
    all.insert(all.begin(), Part(std::bind_front(&Gpt::embed, this), {tokens}, {positions}));
    all.push_back(Part(std::bind_front(&Gpt::head, this), {tokens}));
    return all;
  }

  nn::Embedding tokens = register_module("tokens", nn::Embedding(kVocabulary, kWidth));
  at::Tensor positions = register_parameter("positions", at::randn({kContext, kWidth}));
  nn::Sequential blocks = register_module("blocks", nn::Sequential());
};

/// A model with the batch of all ranks at each step.
struct Problem {
  std::function<Model(int seed)> build;
  std::function<data::Batch(int step)> batch;
};

/// Batches are uneven, and at step 2 most ranks and micro-batches have nothing.
inline int64_t count_at(int step) { return std::array{8, 11, 1, 5}[step % 4]; }

/// Its sequence length changes from step to step.
inline Problem gpt(at::ScalarType dtype = at::kDouble) {
  return {[=](int seed) -> Model {
            torch::manual_seed(seed);
            const auto model = std::make_shared<Gpt>();
            model->to(dtype);
            return model;
          },
          [](int step) {
            const at::Tensor text =
                at::randint(Gpt::kVocabulary, {count_at(step), Gpt::kContext + 1 - step % 3},
                            at::detail::createCPUGenerator(step), at::kLong);
            return data::Batch{text.slice(1, 0, -1), text.slice(1, 1)};
          }};
}

/// Of sizes that no rank count divides. It has a channels-last weight, a frozen one, parts that have none,
/// one that works in place, and a layer so large that the ranks of a host read it where it lies.
inline Problem odd() {
  return {[](int seed) -> Model {
            torch::manual_seed(seed);
            nn::Sequential model(nn::Unflatten(1, std::vector<int64_t>{5, 1, 1}),
                                 nn::Conv2d(nn::Conv2dOptions(5, 7, 3).padding(2)), nn::Flatten(),
                                 nn::Linear(63, 541), nn::ReLU(nn::ReLUOptions(true)), nn::Linear(541, 11),
                                 nn::Tanh(), nn::Linear(11, 3));
            model->to(at::kDouble);
            const std::vector<at::Tensor> all = model->parameters();
            all[0].set_data(all[0].detach().contiguous(at::MemoryFormat::ChannelsLast));
            all[5].set_requires_grad(false);
            return model;
          },
          [](int step) { return samples(count_at(step), step); }};
}

inline std::vector<at::Tensor> tensors_of(const NamedTensors& named) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(named.size());
  for (const auto& [name, tensor] : named) tensors.push_back(tensor);
  return tensors;
}

/// All of a whole model's tensors, ordered by name.
inline at::Tensor values_of(const Model& model) {
  NamedTensors state = model.state();
  std::ranges::sort(state, {}, &NamedTensors::value_type::first);
  return flat(tensors_of(state));
}

/// The same of any model, by way of a file.
inline at::Tensor values_of(const Group& world, const Model& model) {
  const TemporaryFolder own;
  const std::string file = world.all_gather_strings(own.path / "model.safetensors")[0];
  save(world, model, file);
  const at::Tensor values = flat(tensors_of(read_safetensors(file)));
  world.barrier();
  return values;
}

/// Epsilon is large, so that Adam does not magnify the rounding in a gradient that is really zero.
inline constexpr double kRate = 0.01, kEpsilon = 1e-3, kMostNorm = 0.7;

/// One process, with nothing of Lockstep's.
struct Reference {
  explicit Reference(const Problem& problem) : Reference(problem.build(0)) {}
  explicit Reference(const Model& model)
      : model(model),
        optimizer(tensors_of(model.parameters()), torch::optim::AdamWOptions(kRate).eps(kEpsilon)) {}

  double step(const data::Batch& batch) {
    return step([&] { return nn::functional::cross_entropy(model.forward(batch.inputs), batch.targets); });
  }
  double step(const std::function<at::Tensor()>& mean_loss) {
    optimizer.zero_grad();
    const at::Tensor loss = mean_loss();
    loss.backward();
    norm = nn::utils::clip_grad_norm_(tensors_of(model.parameters()), kMostNorm);
    optimizer.step();
    return loss.item<double>();
  }

  Model model;
  torch::optim::AdamW optimizer;
  double norm = 0;
};

struct Case {
  std::string name;
  int ranks = 2;
  MeshShape shape;
  PipelineOptions pipeline;
  Path path = Path::SharedMemory;
  TrainStepOptions options;
  bool stock_optimizer = false, recompute = false, spread = false;
};

inline std::ostream& operator<<(std::ostream& out, const Case& layout) { return out << layout.name; }

/// One rank's training in a layout.
struct Rank {
  Rank(const Group& world, const Case& layout, const Model& whole)
      : mesh(world, layout.shape),
        model(divided(mesh, layout, whole)),
        optimizer(optimizer_for(model, layout.stock_optimizer)),
        step(world, model, *optimizer, cross_entropy, clipping(layout.options)) {}

  /// Returns the mean loss of all ranks.
  double train(const data::Batch& all) {
    const auto [inputs, targets] = share(mesh.data(), all);
    const at::Tensor sum = step(inputs, targets).to(at::kDouble) * inputs.size(0);
    mesh.data().all_reduce(sum);
    return sum.item<double>() / all.inputs.size(0);
  }

  Mesh mesh;
  Model model;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
  TrainStep step;

 private:
  static Model divided(const Mesh& mesh, const Case& layout, Model model) {
    if (layout.spread) spread(mesh.world(), model);
    if (layout.recompute) model = recomputed(model);
    if (layout.shape.stages > 1 || layout.pipeline.micro_batches > 1)
      return Pipeline(mesh, model, layout.pipeline);
    return layout.shape.shards > 1 ? Model(FullyShardedDataParallel(mesh, model)) : model;
  }

  static std::unique_ptr<torch::optim::Optimizer> optimizer_for(const Model& model, bool stock) {
    const std::vector<at::Tensor> all = tensors_of(model.parameters());
    if (stock)
      return std::make_unique<torch::optim::AdamW>(all, torch::optim::AdamWOptions(kRate).eps(kEpsilon));
    return std::make_unique<optim::AdamW>(all, optim::AdamWOptions{.lr = kRate, .eps = kEpsilon});
  }

  static TrainStepOptions clipping(TrainStepOptions options) {
    options.max_grad_norm = kMostNorm;
    return options;
  }
};

}  // namespace lockstep::testing
