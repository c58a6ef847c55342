// Times the command's gpt under DataParallel or DistributedDataParallel, for bench/layouts.py.

#include <fmt/format.h>
#include <lockstep/lockstep.h>

#include "cli/torch/models.h"
#include "cli/torch/progress.h"

namespace {

using namespace lockstep;

constexpr int64_t kVocabulary = 8192, kGlobalBatch = 8;
constexpr int kWays = 2, kWarmUp = 2, kSteps = 4;

Model build() { return cli::gpt({kVocabulary}); }

void time_steps(const Group& world, const Model& model) {
  std::vector<at::Tensor> parameters;
  for (const auto& [name, parameter] : model.parameters()) parameters.push_back(parameter);
  optim::AdamW optimizer(parameters, {.lr = 3e-4});
  cli::Stopwatch watch;
  for (int step = -kWarmUp; step < kSteps; ++step) {
    if (step == 0) watch = {};
    const at::Tensor text =
        at::randint(kVocabulary, {kGlobalBatch / world.size(), cli::kGptContext + 1}, at::kLong);
    optimizer.zero_grad();
    cross_entropy(model.forward(text.slice(1, 0, -1)).flatten(0, 1), text.slice(1, 1).flatten()).backward();
    optimizer.step();
  }
  if (world.rank() == 0) fmt::print("{{\"step_ms\": {}}}\n", 1e3 * watch.seconds() / kSteps);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc > 1 && std::string_view(argv[1]) == "DataParallel") {
    const Group alone = init();
    time_steps(alone, DataParallel(build(), std::vector<at::Device>(kWays, at::kCPU), build));
    return 0;
  }
  spawn(kWays, [](const Group& world) {
    const Model model = build();
    const DistributedDataParallel ddp(world, model);
    time_steps(world, model);
  });
}
