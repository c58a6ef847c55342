// Lets Python tests see what the library reads.
//
//     data_probe open FOLDER OUT RESIZE SIZE CACHE_BYTES    writes every sample to OUT<rank>
//     data_probe download URL PATH DIGEST

#include <fmt/ranges.h>

#include "lockstep/lockstep.h"

namespace {

using namespace lockstep;

void dump(char** arguments) {
  const Group world = init();
  const data::Transform plain = {.resize = std::stoi(arguments[2]), .size = std::stoi(arguments[3])};
  const data::Transform random = {.crop = data::Crop::RandomResized, .size = plain.size, .flip = true};
  const data::Splits splits = data::open(arguments[0], {.train = plain.size > 0 ? random : plain,
                                                        .valid = plain,
                                                        .cache_bytes = std::stoll(arguments[4]),
                                                        .group = world});
  NamedTensors tensors;
  for (const auto& [name, dataset] : {std::pair("train", splits.train), std::pair("valid", splits.valid)}) {
    std::vector<at::Tensor> inputs, targets;
    for (const data::Batch& batch : Loader({}, dataset, {.batch_size = 3, .shuffle = false, .seed = 0})) {
      inputs.push_back(batch.inputs);
      targets.push_back(batch.targets);
    }
    tensors.emplace_back(name, (at::cat(inputs) * 255).round().to(at::kByte).permute({0, 2, 3, 1}));
    tensors.emplace_back(fmt::format("{}_labels", name), at::cat(targets));
  }
  write_safetensors(fmt::format("{}{}", arguments[1], world.rank()), tensors,
                    {{"class_names", fmt::to_string(fmt::join(splits.class_names, "/"))},
                     {"fingerprint", splits.fingerprint},
                     {"notes", fmt::to_string(fmt::join(splits.notes, "\n"))},
                     {"streamed", fmt::to_string(splits.train.prefetch())}});
}

}  // namespace

int main(int /*count*/, char** arguments) try {
  if (std::string_view(arguments[1]) == "open") {
    dump(arguments + 2);
  } else {
    download(arguments[2], arguments[3], arguments[4]);
  }
  return 0;
} catch (const Error& error) {
  fmt::print(stderr, "{}\n", error.what());
  return dynamic_cast<const InputError*>(&error) != nullptr ? 2 : 1;
}
