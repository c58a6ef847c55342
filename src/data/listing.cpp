#include "data/listing.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <zlib.h>

#include <algorithm>
#include <optional>
#include <random>
#include <span>
#include <unordered_map>

#include "lockstep/error.h"

namespace lockstep::data {
namespace {

namespace fs = std::filesystem;
constexpr size_t kHoldOutOneIn = 10;
constexpr size_t kMostClassesNamed = 10;

// The folders within one that may hold images.
struct Branches {
  explicit Branches(const fs::path& folder) : place(folder) {
    for (std::string& name : Entries(folder).folders)
      (holds_other_things(folder / name) ? unused : names).push_back(std::move(name));
  }

  fs::path place;
  Names names, unused;
};

// Unpacking an archive often leaves a folder whose only content is another. That is no class unless a model
// has a class of its name, or it has images of its own.
Branches unwrapped(const Branches& branches, const Names& known_classes) {
  constexpr int kMostWrappers = 4;
  Branches inner = branches;
  for (int i = 0; i < kMostWrappers && inner.names.size() == 1; ++i) {
    const fs::path only = inner.place / inner.names[0];
    if (std::ranges::count(known_classes, inner.names[0]) > 0 || !Entries(only).images.empty()) break;
    inner = Branches(only);
  }
  return inner.names.size() > 1 ? inner : branches;
}

bool has_word(const std::string& name, std::string_view word) {
  std::string spaced = ' ' + name + ' ';
  for (char& letter : spaced) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
    if (letter < 'a' || letter > 'z') letter = ' ';
  }
  return spaced.find(fmt::format(" {} ", word)) != std::string::npos;
}

// Where the class folders are. A split is named with one of its words, as in "Train" or "seg_train", and
// holds folders: that tells it from a class of trains.
struct Layout {
  explicit Layout(const fs::path& root, const Names& known_classes = {}) {
    const Branches outer(root), inner = unwrapped(outer, known_classes);
    // A lone folder that is named like a split is one, unless it holds both.
    Branches rest = find_splits(inner);
    if (!train || !valid) rest = find_splits(outer);
    if (!train && !valid) rest = find_splits(inner);
    if (!train && !valid) {
      train = rest;
    } else {
      unused = rest.names;
      if (train) train = unwrapped(*train, known_classes);
      if (valid) valid = unwrapped(*valid, train && known_classes.empty() ? train->names : known_classes);
    }
    unused.insert(unused.end(), rest.unused.begin(), rest.unused.end());
    if (train && train->place != rest.place)
      unused.insert(unused.end(), train->unused.begin(), train->unused.end());
  }

  std::optional<Branches> train, valid;
  Names unused;

 private:
  // Returns the other folders.
  Branches find_splits(Branches rest) {
    const auto take = [&](std::initializer_list<std::string_view> words) -> std::optional<Branches> {
      for (const std::string_view word : words) {
        for (auto name = rest.names.begin(); name != rest.names.end(); ++name) {
          if (!has_word(*name, word)) continue;
          Branches split(rest.place / *name);
          if (split.names.empty()) continue;
          rest.names.erase(name);
          return split;
        }
      }
      return std::nullopt;
    };
    train = take({"train", "training"});
    valid = take({"val", "valid", "validation", "test", "testing"});
    return rest;
  }
};

class Lister {
 public:
  explicit Lister(const Inspector& inspector) : collector_(inspector) {}

  // Empty class folders count only where they would shift the labels.
  LabelledFiles split(const Branches& folders, const Names& class_names, bool is_training) {
    const fs::path& place = folders.place;
    std::unordered_map<std::string_view, int64_t> labels;
    for (const std::string& name : class_names) labels.emplace(name, labels.size());
    for (const std::string& name : Entries(place).images) collector_.skip_loose(place / name);
    auto images = collector_.collect(place, folders.names);
    LabelledFiles files;
    for (size_t i = 0; i < images.size(); ++i) {
      const std::string& name = folders.names[i];
      mix(name);
      if (images[i].empty()) {
        if (!is_training) continue;
        throw InputError(fmt::format("the class folder {} holds no JPEG or PNG image: add some, or remove it",
                                     (place / name).string()));
      }
      if (!labels.contains(name)) {
        throw InputError(
            fmt::format("{} is not one of the {} classes of the training images: rename it, or move it away",
                        (place / name).string(), class_names.size()));
      }
      for (auto& [path, bytes] : images[i]) {
        mix(fmt::format("{}/{}", std::string_view(path).substr(path.rfind('/') + 1), bytes));
        files.paths.push_back(std::move(path));
      }
      files.labels.resize(files.paths.size(), labels[name]);
    }
    if (files.paths.empty())
      throw InputError(fmt::format("{} has no class folder with an image", place.string()));
    return files;
  }

  void finish(const Layout& layout, Listing& listing) const {
    listing.fingerprint = fingerprint();
    if (!layout.unused.empty())
      listing.notes.push_back(fmt::format("Not using the folders {}", fmt::join(layout.unused, ", ")));
    std::ranges::move(collector_.finish(), std::back_inserter(listing.notes));
  }

  std::string fingerprint() const { return fmt::format("{:08x}", checksum_); }

 private:
  void mix(const std::string& text) {
    checksum_ = crc32_z(checksum_, reinterpret_cast<const Bytef*>(text.c_str()), text.size() + 1);
  }

  ImageCollector collector_;
  uLong checksum_ = 0;
};

Names classes_in(const Branches& folders) {
  if (!folders.names.empty()) return folders.names;
  const std::string place = folders.place;
  if (!Entries(place).images.empty())
    throw InputError(place +
                     " has images, but no classes: put the images of each class in a folder of its name");
  throw InputError(
      place +
      " holds no data set: it needs MNIST's or CIFAR's binary files, or a folder of images for each class");
}

// Takes a tenth of each class, and at least one image of a class that has two. The seed is fixed, so that
// every run and every later evaluation holds out the same images.
LabelledFiles hold_out(LabelledFiles& files) {
  std::mt19937_64 random(0);  // NOLINT(bugprone-random-generator-seed)
  LabelledFiles kept, held;
  for (size_t i = 0; i < files.paths.size();) {
    const int64_t label = files.labels[i];
    size_t left = std::ranges::upper_bound(files.labels, label) - files.labels.begin() - i;
    for (size_t wanted = left < 2 ? 0 : std::max<size_t>(1, left / kHoldOutOneIn); left > 0; --left, ++i) {
      const bool hold = random() % left < wanted;
      wanted -= hold ? 1 : 0;
      (hold ? held : kept).paths.push_back(std::move(files.paths[i]));
      (hold ? held : kept).labels.push_back(label);
    }
  }
  files = std::move(kept);
  return held;
}

}  // namespace

Listing list_for_training(const fs::path& root, const Inspector& inspector) {
  const Layout layout(root);
  if (!layout.train)
    throw InputError(fmt::format("{} has {}, but no folder named train", root.string(),
                                 layout.valid->place.filename().string()));
  Listing listing{.class_names = classes_in(*layout.train)};
  if (listing.class_names.size() == 1) {
    throw InputError(fmt::format(
        "{} holds only the folder {:?}: a classifier needs a folder for each of two or more classes",
        layout.train->place.string(), listing.class_names[0]));
  }
  Lister lister(inspector);
  listing.train = lister.split(*layout.train, listing.class_names, /*is_training=*/true);
  listing.valid = layout.valid ? lister.split(*layout.valid, listing.class_names, /*is_training=*/false)
                               : hold_out(listing.train);
  if (listing.valid.paths.empty())
    throw InputError(
        fmt::format("{} has one image a class, which leaves none for validation", root.string()));
  listing.notes.push_back(fmt::format(
      "{} classes, {} training images, and {} for validation {}", listing.class_names.size(),
      listing.train.paths.size(), listing.valid.paths.size(),
      layout.valid ? "from " + layout.valid->place.string() : "held out, as there is no validation folder"));
  const std::span named(listing.class_names.data(), std::min(listing.class_names.size(), kMostClassesNamed));
  listing.notes.push_back(fmt::format("The classes are {}{}", fmt::join(named, ", "),
                                      named.size() < listing.class_names.size() ? " and more" : ""));
  lister.finish(layout, listing);
  return listing;
}

Listing list_for_evaluation(const fs::path& root, const Names& class_names,
                            const std::string& fingerprint_trained_on, const Inspector& inspector) {
  const Layout layout(root, class_names);
  const Branches& folder = layout.valid ? *layout.valid : *layout.train;
  Listing listing{.class_names =
                      class_names.empty() ? classes_in(layout.train.value_or(folder)) : class_names};
  Lister lister(inspector);
  listing.valid = lister.split(folder, listing.class_names, /*is_training=*/false);
  const bool was_trained_on = !layout.valid && lister.fingerprint() == fingerprint_trained_on;
  if (was_trained_on) listing.valid = hold_out(listing.valid);
  listing.notes.push_back(fmt::format("Evaluating {} {} images of {}{}", was_trained_on ? "the" : "all",
                                      listing.valid.paths.size(), folder.place.string(),
                                      was_trained_on ? " that training held out"
                                      : layout.valid ? ""
                                                     : ", including any that the model was trained on"));
  lister.finish(layout, listing);
  return listing;
}

Names some_images(const fs::path& root) {
  constexpr size_t kClasses = 8, kEach = 4, kDepth = 64;
  const Layout layout(root);
  const Branches& folder = layout.train ? *layout.train : *layout.valid;
  Names paths;
  for (size_t classes = 0; const std::string& name : classes_in(folder)) {
    fs::path place = folder.place / name;
    Entries entries(place);
    for (size_t depth = 0; entries.images.empty() && !entries.folders.empty() && depth < kDepth; ++depth)
      entries = Entries(place /= entries.folders[0]);
    const size_t before = paths.size();
    for (size_t i = 0; i < entries.images.size() && paths.size() < before + kEach; ++i) {
      std::string path = place / entries.images[i];
      if (inspect(path).verdict == Inspection::Sound) paths.push_back(std::move(path));
    }
    if (paths.size() > before && ++classes == kClasses) break;
  }
  return paths;
}

}  // namespace lockstep::data
