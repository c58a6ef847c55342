#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "lockstep/data.h"
#include "lockstep/model.h"

namespace lockstep::cli {

/// How an image becomes a model's input outside training.
struct ImageInput {
  data::Transform transform;
  data::Normalization normalization;
};

/// What a weights file says of itself, in the metadata of its header.
struct ModelCard {
  std::string model;
  data::TrainedOn data;
  std::optional<ImageInput> input;

  Metadata metadata() const;
  /// Empty for a file that another program wrote.
  static ModelCard read(const std::filesystem::path& weights);
};

}  // namespace lockstep::cli
