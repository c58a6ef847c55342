#include "data/listing.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <zlib.h>

#include <algorithm>
#include <optional>
#include <random>
#include <span>

#include "lockstep/error.h"

namespace lockstep::data {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;
using Words = std::initializer_list<std::string_view>;

constexpr size_t kHoldOutOneIn = 10;
constexpr size_t kMostDepth = 64;

std::string lower(std::string text) {
  for (char& letter : text) letter = letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter;
  return text;
}

bool has_extension(const std::string& name, Words extensions) {
  return std::ranges::count(extensions, lower(fs::path(name).extension())) > 0;
}

// What one folder holds, sorted, without the litter of operating systems and file servers.
struct Entries {
  explicit Entries(const fs::path& folder) {
    std::error_code error;
    for (const auto& entry : fs::directory_iterator(folder, error)) {
      std::string name = entry.path().filename();
      if (name.starts_with('.') || name == "__MACOSX" || name == "@eaDir" || name == "lost+found") continue;
      if (std::error_code broken; entry.is_directory(broken)) {
        folders.push_back(std::move(name));
      } else if (has_extension(name, {".jpg", ".jpeg", ".jpe", ".jfif", ".png"})) {
        images.push_back(std::move(name));
      } else if (broken && entry.is_symlink()) {
        throw InputError(fmt::format("{} is a broken link", entry.path().string()));
      } else if (has_extension(name, {".avif", ".bmp", ".gif", ".heic", ".heif", ".jxl", ".pgm", ".ppm",
                                      ".tif", ".tiff", ".webp"})) {
        unreadable.push_back(std::move(name));
      }
    }
    if (error)
      throw InputError(fmt::format("cannot read the folder {}: {}", folder.string(), error.message()));
    for (Names* names : {&folders, &images, &unreadable}) std::ranges::sort(*names);
  }

  Names folders, images, unreadable;
};

// Where the class folders are. A split is named with one of its words, as in "Train" or "seg_train", and
// holds folders: that tells it from a class of trains.
struct Layout {
  explicit Layout(const fs::path& root) : train(root) {
    Names rest = Entries(root).folders;
    const auto take = [&](Words words) -> std::optional<fs::path> {
      for (const std::string_view word : words) {
        const auto is_named = [&](const std::string& name) {
          std::string spaced = ' ' + lower(name) + ' ';
          std::ranges::replace_if(spaced, [](char letter) { return letter < 'a' || letter > 'z'; }, ' ');
          return spaced.find(fmt::format(" {} ", word)) != std::string::npos &&
                 !Entries(root / name).folders.empty();
        };
        const auto found = std::ranges::find_if(rest, is_named);
        if (found == rest.end()) continue;
        fs::path path = root / *found;
        rest.erase(found);
        return path;
      }
      return std::nullopt;
    };
    const auto training = take({"train", "training"});
    valid = take({"val", "valid", "validation", "test", "testing"});
    if (training) train = *training;
    if (!training && valid) train.reset();
    if (training || valid) unused = rest;
  }

  std::optional<fs::path> train, valid;
  Names unused;
};

class Lister {
 public:
  // Empty class folders count only where they would shift the labels.
  LabelledFiles split(const fs::path& folder, const Names& class_names, bool is_training) {
    const Entries entries(folder);
    for (const std::string& name : entries.images) loose_.add(folder / name);
    LabelledFiles files;
    for (const std::string& name : entries.folders) {
      const size_t before = files.paths.size();
      mix(name);
      walk(folder / name, {}, files.paths);
      if (files.paths.size() == before) {
        if (!is_training) continue;
        throw InputError(fmt::format("the class folder {} holds no JPEG or PNG image: add some, or remove it",
                                     (folder / name).string()));
      }
      const auto label = std::ranges::find(class_names, name);
      if (label == class_names.end())
        throw InputError(fmt::format("{} is not one of the {} classes of the training images",
                                     (folder / name).string(), class_names.size()));
      files.labels.resize(files.paths.size(), label - class_names.begin());
    }
    if (files.paths.empty())
      throw InputError(fmt::format("{} has no class folder with an image", folder.string()));
    return files;
  }

  void finish(const Layout& layout, Listing& listing) const {
    listing.fingerprint = fingerprint();
    if (!layout.unused.empty())
      listing.notes.push_back(fmt::format("Not using the folders {}", fmt::join(layout.unused, ", ")));
    loose_.report("in no class folder", listing.notes);
    unreadable_.report("neither JPEG nor PNG", listing.notes);
  }

  std::string fingerprint() const { return fmt::format("{:08x}", checksum_); }

 private:
  struct Skipped {
    size_t count = 0;
    fs::path first;

    void add(const fs::path& path) {
      if (count++ == 0) first = path;
    }
    void report(std::string_view why, Names& notes) const {
      if (count > 0)
        notes.push_back(fmt::format("Skipping {} image{} {}, such as {}", count,
                                    count == 1 ? " that is" : "s that are", why, first.string()));
    }
  };

  void walk(const fs::path& folder, std::vector<fs::path> above, Names& paths) {
    const fs::path real = fs::canonical(folder);
    const auto is_inside = [&](const fs::path& path) {
      return std::ranges::mismatch(real, path).in1 == real.end();
    };
    if (std::ranges::any_of(above, is_inside))
      throw InputError(fmt::format("{} links to a folder that holds it", folder.string()));
    if (above.size() == kMostDepth)
      throw InputError(fmt::format("{} lies more than {} folders deep", folder.string(), kMostDepth));
    above.push_back(real);
    const Entries entries(folder);
    for (const std::string& name : entries.unreadable) unreadable_.add(folder / name);
    for (const std::string& name : entries.images) {
      std::error_code error;
      mix(fmt::format("{}/{}", name, fs::file_size(paths.emplace_back(folder / name), error)));
      if (error) throw InputError(fmt::format("cannot read the image {}: {}", paths.back(), error.message()));
    }
    for (const std::string& name : entries.folders) walk(folder / name, above, paths);
  }

  void mix(const std::string& text) {
    checksum_ = crc32_z(checksum_, reinterpret_cast<const Bytef*>(text.c_str()), text.size() + 1);
  }

  uLong checksum_ = 0;
  Skipped loose_, unreadable_;
};

Names classes_in(const fs::path& folder) {
  Names names = Entries(folder).folders;
  if (names.empty()) {
    throw InputError(
        fmt::format("{} holds no data set: it needs MNIST's or CIFAR's binary files, or a folder of images "
                    "for each class",
                    folder.string()));
  }
  return names;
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

Listing list_for_training(const fs::path& root) {
  const Layout layout(root);
  if (!layout.train)
    throw InputError(fmt::format("{} has {}, but no folder named train", root.string(),
                                 layout.valid->filename().string()));
  Listing listing{.class_names = classes_in(*layout.train)};
  if (listing.class_names.size() == 1) {
    throw InputError(fmt::format(
        "{} holds only the folder {:?}: a classifier needs a folder for each of two or more classes",
        layout.train->string(), listing.class_names[0]));
  }
  Lister lister;
  listing.train = lister.split(*layout.train, listing.class_names, /*is_training=*/true);
  listing.valid = layout.valid ? lister.split(*layout.valid, listing.class_names, /*is_training=*/false)
                               : hold_out(listing.train);
  if (listing.valid.paths.empty())
    throw InputError(
        fmt::format("{} has one image a class, which leaves none for validation", root.string()));
  listing.notes.push_back(fmt::format(
      "{} classes, {} training images, and {} for validation {}", listing.class_names.size(),
      listing.train.paths.size(), listing.valid.paths.size(),
      layout.valid ? "from " + layout.valid->string() : "held out, as there is no validation folder"));
  lister.finish(layout, listing);
  return listing;
}

Listing list_for_evaluation(const fs::path& root, const Names& class_names,
                            const std::string& fingerprint_trained_on) {
  const Layout layout(root);
  const fs::path folder = layout.valid ? *layout.valid : *layout.train;
  Listing listing{.class_names =
                      class_names.empty() ? classes_in(layout.train.value_or(folder)) : class_names};
  Lister lister;
  listing.valid = lister.split(folder, listing.class_names, /*is_training=*/false);
  const bool was_trained_on = !layout.valid && lister.fingerprint() == fingerprint_trained_on;
  if (was_trained_on) listing.valid = hold_out(listing.valid);
  listing.notes.push_back(fmt::format("Evaluating {} {} images of {}{}", was_trained_on ? "the" : "all",
                                      listing.valid.paths.size(), folder.string(),
                                      was_trained_on ? " that training held out"
                                      : layout.valid ? ""
                                                     : ", including any that the model was trained on"));
  lister.finish(layout, listing);
  return listing;
}

Names some_images(const fs::path& root) {
  constexpr size_t kClasses = 8, kEach = 4;
  const Layout layout(root);
  const fs::path folder = layout.train ? *layout.train : *layout.valid;
  const Names classes = classes_in(folder);
  Names paths;
  for (const std::string& name : std::span(classes).first(std::min(kClasses, classes.size()))) {
    fs::path place = folder / name;
    Entries entries(place);
    for (size_t depth = 0; entries.images.empty() && !entries.folders.empty() && depth < kMostDepth; ++depth)
      entries = Entries(place /= entries.folders[0]);
    entries.images.resize(std::min(kEach, entries.images.size()));
    for (const std::string& image : entries.images) paths.push_back(place / image);
  }
  return paths;
}

}  // namespace lockstep::data
