#include "workloads.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <future>

#include "lockstep/lockstep.h"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kDigitSide = 28, kPhotoSide = 224;
// Images up to this side are treated as CIFAR's are, and larger ones as ImageNet's.
constexpr int64_t kMostSmallSide = 64;
// torchvision's oldest weights lack this counter, which nothing here reads.
constexpr std::string_view kBatchCounter = ".num_batches_tracked";

at::Tensor next_token_loss(const at::Tensor& logits, const at::Tensor& targets) {
  return cross_entropy(logits.flatten(0, 1), targets.flatten());
}

const std::vector<Workload>& workloads() {
  static const std::vector<Workload> all = {
      {"mnist-cnn", mnist_cnn, {"10", 128}, Inputs::Digits, 16, 0.01, 0.5, {{0.1307}, {0.3081}}},
      {"mnist-bn", mnist_bn, {"7", 18432}, Inputs::Digits, 512, 1e-4, 0},
      {"mnist-mlp", mnist_mlp, {"3", 128}, Inputs::Digits, 64, 1e-3, 0},
      {"toy", toy, {"2", 10}, Inputs::Numbers, 100, 1e-3, 0, {}, lockstep::mse_loss},
      {"resnet18", resnet18, {"fc", 512}, Inputs::Images, 64, 1e-3},
      {"resnet34", resnet34, {"fc", 512}, Inputs::Images, 64, 1e-3},
      {"resnet50", resnet50, {"fc", 2048}, Inputs::Images, 64, 1e-3},
      {"gpt", gpt, {"tokens", 384}, Inputs::Tokens, 4, 3e-4, {}, {}, next_token_loss, 16},
      {"gpt-medium", gpt_medium, {"tokens", 1024}, Inputs::Tokens, 1, 3e-4, {}, {}, next_token_loss, 4},
  };
  return all;
}

void tell(std::string_view note) {
  if (current_job().rank == 0) fmt::print(stderr, "{}\n", note);
}

// Tells why the command is silent, if `work` takes a while.
template <class Work>
auto telling_if_slow(const std::string& note, Work work) {
  std::promise<void> end;
  const auto teller = std::async(std::launch::async, [&note, ended = end.get_future()] {
    if (ended.wait_for(std::chrono::seconds(3)) == std::future_status::timeout) tell(note);
  });
  const auto ending = c10::make_scope_exit([&] { end.set_value(); });
  return work();
}

data::Splits random_regression() {
  const at::Generator generator = at::detail::createCPUGenerator(1);
  const auto draw = [&](int64_t count) {
    const at::Tensor inputs = at::randn({count, 1000, 10}, generator);
    return data::Dataset(inputs, at::randn({count, 1000, 5}, generator));
  };
  return {.train = draw(10'000), .valid = draw(500), .classes = 5};
}

data::Splits random_tokens() {
  constexpr int64_t kVocabulary = 8192;
  const at::Generator generator = at::detail::createCPUGenerator(1);
  const auto draw = [&](int64_t count) {
    const at::Tensor tokens = at::randint(kVocabulary, {count, kGptContext + 1}, generator, at::kLong);
    return data::Dataset(tokens.slice(1, 0, -1), tokens.slice(1, 1));
  };
  return {.train = draw(20'000),
          .valid = draw(100),
          .classes = kVocabulary,
          .notes = {"Without --data, the tokens are random"}};
}

data::Transform augmented(data::Transform transform, bool flip) {
  const bool is_small = transform.size <= kMostSmallSide;
  transform.crop = is_small ? data::Crop::Random : data::Crop::RandomResized;
  transform.padding = is_small ? (transform.size + 7) / 8 : 0;
  transform.flip = flip;
  return transform;
}

// Fills in the card's input, unless it has one.
data::Splits open_images(Workload& workload, ModelCard& card, const DataFlags& flags,
                         data::OpenOptions options, bool augment) {
  if (flags.data.empty())
    throw InputError("this model needs --data: a data set's folder, or mnist, fashion-mnist or cifar10");
  const fs::path folder = fetch_data(flags.data);
  const auto shape = data::image_shape(folder);
  const bool is_idx = shape[0] == 1, takes_digits = workload.inputs == Inputs::Digits;
  if (takes_digits && is_idx) {
    if (shape[1] != kDigitSide || shape[2] != kDigitSide)
      throw InputError(fmt::format("{} has images of {} x {} pixels, but this model takes 28 x 28",
                                   folder.string(), shape[1], shape[2]));
    options.classes = options.classes.value_or(10);
  }
  if (!card.input || flags.image_size) {
    const bool is_small = std::max(shape[1], shape[2]) <= kMostSmallSide;
    const ImageInput input = workload.image_input(
        flags.image_size || takes_digits || !is_small ? flags.image_size : std::min(shape[1], shape[2]));
    card.input = {input.transform, card.input.value_or(input).normalization};
  }
  const int64_t side = card.input->transform.size;
  if (side > kMostSmallSide)
    workload.eval_batch_size = std::max<int64_t>(1, 16 * kPhotoSide * kPhotoSide / (side * side));
  options.normalization = card.input->normalization;
  options.train = options.valid = card.input->transform;
  // A mirrored digit or letter is another one.
  if (augment && !takes_digits) options.train = augmented(options.train, /*flip=*/!is_idx);
  if (flags.cache_mib) options.cache_bytes = *flags.cache_mib << 20;
  if (current_job().size > 1) options.group = init();
  data::Splits splits = telling_if_slow("Reading the images in " + folder.string(),
                                        [&] { return data::open(folder, options); });
  if (takes_digits && !is_idx)
    splits.notes.push_back(workload.name + " sees the images in grey, at 28 x 28 pixels");
  return splits;
}

Task open_task(Workload workload, ModelCard card, const DataFlags& flags, const data::OpenOptions& options,
               bool augment) {
  if (flags.image_size && workload.inputs != Inputs::Images)
    throw InputError("--image-size is for the ResNets");
  const data::Splits splits = workload.takes_images() ? open_images(workload, card, flags, options, augment)
                              : workload.inputs == Inputs::Numbers ? random_regression()
                              : flags.data.empty()                 ? random_tokens()
                                                                   : data::open_text(flags.data, kGptContext);
  for (const std::string& note : splits.notes) tell(note);
  card.model = workload.name;
  card.data = {splits.class_names, splits.fingerprint};
  return {workload, splits, card.metadata()};
}

}  // namespace

ImageInput Workload::image_input(std::optional<int64_t> side) const {
  if (inputs == Inputs::Digits)
    return {{.resize = kDigitSide, .size = kDigitSide, .channels = 1}, normalization};
  const int64_t size = side.value_or(kPhotoSide);
  if (size <= kMostSmallSide)
    return {{.resize = size, .size = size, .channels = 3}, {{0.4914, 0.4822, 0.4465}, {0.247, 0.243, 0.261}}};
  return {{.resize = size * 8 / 7, .size = size, .channels = 3},
          {{0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}}};
}

bool is_workload(const std::string& name) {
  return std::ranges::count(workloads(), name, &Workload::name) > 0;
}

const Workload& workload_named(const std::string& name) {
  if (is_workload(name)) return *std::ranges::find(workloads(), name, &Workload::name);
  throw InputError(fmt::format("there is no model {:?}: choose one of {}", name, workload_names()));
}

std::string workload_names() {
  std::vector<std::string> names;
  for (const Workload& workload : workloads()) names.push_back(workload.name);
  return fmt::to_string(fmt::join(names, ", "));
}

StoredModel::StoredModel(fs::path weights, const Workload& workload) : path(std::move(weights)) {
  const NamedTensors tensors = read_shapes(path);
  const auto find = [&](const std::string& name) {
    return std::ranges::find_if(
        tensors, [&](const auto& item) { return item.first == name || item.first == "module." + name; });
  };
  const auto head = find(workload.head.name + ".weight");
  if (head == tensors.end() || head->second.dim() != 2 || head->second.size(0) == 0 ||
      head->second.size(1) != workload.head.inputs)
    throw InputError(fmt::format("{} does not fit {}: it has no {}.weight with {} columns", path.string(),
                                 workload.name, workload.head.name, workload.head.inputs));
  classes = head->second.size(0);
  counts_batches =
      std::ranges::any_of(tensors, [](const auto& item) { return item.first.ends_with(kBatchCounter); });
  const Model shapes = workload.build({classes, drop_weights});
  drop_weights(shapes);
  load_into(shapes);
}

void StoredModel::load_into(const Model& model, const std::string& new_head) const {
  load(model, path, {.skip = [&](const std::string& name) {
         return (!counts_batches && name.ends_with(kBatchCounter)) || name.starts_with(new_head + '.');
       }});
}

void Task::load_pretrained(const Model& model) const {
  if (pretrained)
    pretrained->load_into(model, pretrained->classes == splits.classes ? "" : workload.head.name);
}

std::unique_ptr<optim::Optimizer> Task::optimizer(const Model& model) const {
  std::vector<at::Tensor> tensors;
  for (const auto& [name, tensor] : model.parameters()) tensors.push_back(tensor);
  if (!workload.momentum)
    return std::make_unique<optim::AdamW>(tensors, optim::AdamWOptions{.lr = workload.lr});
  return std::make_unique<optim::SGD>(tensors,
                                      optim::SGDOptions{.lr = workload.lr, .momentum = *workload.momentum});
}

Task prepare(const TrainFlags& flags) {
  Workload workload = workload_named(flags.model);
  workload.batch_size = flags.batch_size.value_or(workload.batch_size);
  workload.lr = flags.lr.value_or(workload.lr);
  const fs::path weights = flags.pretrained.empty() ? fs::path() : fetch_weights(flags.pretrained);
  if (!weights.empty()) read_metadata(weights);  // a wrong name is reported before the data is decoded
  Task task = open_task(workload, {}, flags, {}, flags.augment);
  if (workload.inputs == Inputs::Images) task.metadata["augmented"] = flags.augment ? "yes" : "no";
  if (weights.empty()) return task;
  if (const int64_t classes = task.pretrained.emplace(weights, workload).classes;
      classes != task.splits.classes)
    tell(fmt::format("Replacing the pretrained head of {} classes with a new one of {}", classes,
                     task.splits.classes));
  return task;
}

Task prepare_evaluation(const Workload& workload, const ModelCard& card, int64_t classes,
                        const EvalFlags& flags) {
  return open_task(workload, card, flags, {.classes = classes, .trained_on = card.data}, /*augment=*/false);
}

}  // namespace lockstep::cli
