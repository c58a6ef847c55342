// `lockstep eval` and `lockstep predict`.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "lockstep/lockstep.h"
#include "placement.h"

namespace lockstep::cli {
namespace {

using Json = nlohmann::ordered_json;

constexpr int64_t kPredictBatch = 16;

struct Trained {
  Trained(const std::string& name, const std::string& weights)
      : path(fetch_weights(weights)), card(ModelCard::read(path)) {
    if (name.empty() && card.model.empty())
      throw InputError(fmt::format("{} does not say which model it holds: name one of {}", path.string(),
                                   workload_names()));
    workload = workload_named(name.empty() ? card.model : name);
    if (!card.model.empty() && card.model != workload.name)
      throw InputError(fmt::format("{} holds a {:?}, not a {:?}", path.string(), card.model, workload.name));
    classes = stored.emplace(path, workload).classes;
  }

  Model whole() const {
    Model model = workload.build({classes});
    stored->load_into(model);
    return model;
  }

  std::string class_name(int64_t label) const {
    const auto& names = card.data.class_names;
    return label < std::ssize(names) ? names[label] : std::to_string(label);
  }

  std::filesystem::path path;
  ModelCard card;
  Workload workload;
  int64_t classes;
  std::optional<StoredModel> stored;
};

void print_prediction(const Trained& trained, const std::string& file, const at::Tensor& logits,
                      const PredictFlags& flags) {
  if (!logits.isfinite().all().item<bool>()) throw Error("the model's output for " + file + " is not finite");
  const at::Tensor probabilities = logits.softmax(0),
                   order = logits.argsort(/*stable=*/true, 0, /*descending=*/true);
  Json top = Json::array();
  std::vector<std::string> parts;
  for (int64_t i = 0; i < std::min(flags.top, trained.classes); ++i) {
    const auto label = order[i].item<int64_t>();
    const auto probability = probabilities[label].item<double>();
    top.push_back({{"class", trained.class_name(label)},
                   {"label", label},
                   {"probability", probability},
                   {"logit", logits[label].item<double>()}});
    parts.push_back(fmt::format("{} {:.1f}%", trained.class_name(label), 100 * probability));
  }
  const Json line = {{"file", file},
                     {"class", top[0]["class"]},
                     {"label", top[0]["label"]},
                     {"probability", top[0]["probability"]},
                     {"top", top}};
  fmt::print("{}\n", flags.json ? line.dump(-1, ' ', false, Json::error_handler_t::replace)
                                : fmt::format("{}: {}", file, fmt::join(parts, ", ")));
}

std::vector<std::string> images_among(std::span<const std::string> paths) {
  std::vector<std::string> files;
  for (const std::string& path : paths) {
    std::error_code missing;
    const auto found =
        std::filesystem::is_directory(path, missing) ? data::find_images(path) : data::FoundImages{{path}};
    for (const std::string& note : found.notes) fmt::print(stderr, "{}\n", note);
    files.insert(files.end(), found.paths.begin(), found.paths.end());
  }
  if (files.empty()) throw InputError("name one or more image files, or a folder of them");
  return files;
}

}  // namespace

void eval(const EvalFlags& flags) {
  const Trained trained(flags.model, flags.weights);
  const Task task = prepare_evaluation(trained.workload, trained.card, trained.classes, flags);
  if (task.splits.classes > trained.classes)
    throw InputError(
        fmt::format("the data has {} classes, but the model has {}", task.splits.classes, trained.classes));
  check_layout(flags.layout, task, flags.nproc);
  const int64_t batch_size = flags.batch_size.value_or(task.workload.eval_batch_size);
  const bool plain = is_plain(flags.layout);
  // Before the ranks start, so that they share it.
  const Model whole = plain ? trained.whole() : Model();
  spawn(flags.nproc, [&](const Group& world) {
    const at::Device device = choose_device(world, flags.layout.device);
    const auto drop = [&](const Model& block) { drop_weights(moved(block, device)); };
    const Model model = moved(plain ? whole : trained.workload.build({trained.classes, drop}), device);
    const Placement placement(world, model, flags.layout, task.splits.valid, batch_size);
    if (!plain) trained.stored->load_into(placement.model);
    const Metrics metrics = evaluate(world, placement.model, task.splits.valid.to(device), task.workload.loss,
                                     {.batch_size = batch_size, .replay = device.is_cpu()});
    if (!std::isfinite(metrics.loss)) throw NonFiniteError("the loss is not finite");
    if (world.rank() != 0) return;
    const Json line = {{"valid_loss", metrics.loss},
                       {"valid_accuracy", metrics.accuracy ? Json(*metrics.accuracy) : Json()},
                       {"valid_samples", metrics.samples}};
    const std::string accuracy =
        metrics.accuracy ? fmt::format(" accuracy {:.2f}%", 100 * *metrics.accuracy) : "";
    fmt::print("{}\n", flags.json ? line.dump()
                                  : fmt::format("loss {:.4f}{} on {} samples", metrics.loss, accuracy,
                                                metrics.samples));
  });
}

void predict(const PredictFlags& flags) {
  const std::string name = is_workload(flags.arguments[0]) ? flags.arguments[0] : "";
  const auto files = images_among(std::span(flags.arguments).subspan(name.empty() ? 0 : 1));
  if (current_job().size > 1) throw InputError("predict runs in one process: start it without a launcher");
  const Group alone = init();
  const Trained trained(name, flags.weights);
  if (!trained.workload.takes_images()) throw InputError(trained.workload.name + " does not classify images");
  ImageInput input = trained.card.input.value_or(trained.workload.image_input(flags.image_size));
  if (flags.image_size) input.transform = trained.workload.image_input(flags.image_size).transform;

  const Loader loader(
      alone,
      data::Dataset::image_files(files, at::arange(std::ssize(files)), input.normalization, input.transform),
      {.batch_size = kPredictBatch, .shuffle = false});
  const at::NoGradGuard no_grad;
  const at::Device device = choose_device(alone, flags.device);
  const Model model = moved(trained.whole(), device);
  Replayer replayer;
  // Compiling costs about one batch.
  const bool replays = device.is_cpu() && std::ssize(files) > 2 * kPredictBatch;
  model.in_eval_mode([&] {
    for (const auto& [images, numbers] : loader) {
      at::Tensor logits;
      const auto forward = [&] { logits = model.forward(images.to(device)).cpu(); };
      replays ? replayer(forward) : forward();
      for (int64_t i = 0; i < logits.size(0); ++i)
        print_prediction(trained, files[numbers[i].item<int64_t>()], logits[i], flags);
    }
  });
}

}  // namespace lockstep::cli
