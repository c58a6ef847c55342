#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "data/image_tree.h"

namespace lockstep::data {

struct LabelledFiles {
  std::vector<std::string> paths;
  std::vector<int64_t> labels;
};

/// The image files of a data set with a folder a class, in an order that depends only on their names.
struct Listing {
  LabelledFiles train, valid;
  std::vector<std::string> class_names, notes;
  std::string fingerprint;
};

Listing list_for_training(const std::filesystem::path& root, const Inspector& inspector);
/// Only `valid` has files. Without `class_names`, the labels are those that training would give.
Listing list_for_evaluation(const std::filesystem::path& root, const std::vector<std::string>& class_names,
                            const std::string& fingerprint_trained_on, const Inspector& inspector);
/// A few sound images of the first few classes.
std::vector<std::string> some_images(const std::filesystem::path& root);

}  // namespace lockstep::data
