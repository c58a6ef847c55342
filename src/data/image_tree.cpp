#include "data/image_tree.h"

#include <fmt/format.h>
#include <strings.h>

#include <algorithm>

#include "lockstep/error.h"
#include "lockstep/find_images.h"

namespace lockstep::data {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostDepth = 64;
constexpr size_t kMostNamed = 100;

bool is_litter(const std::string& name) {
  return name.starts_with('.') || name == "__MACOSX" || name == "@eaDir" || name == "lost+found";
}

bool has_extension(const std::string& name, std::initializer_list<const char*> extensions) {
  const char* own = name.c_str() + std::min(name.rfind('.'), name.size());
  return std::ranges::any_of(extensions, [&](const char* each) { return strcasecmp(own, each) == 0; });
}

bool is_named_readable(const std::string& name) {
  return has_extension(name, {".jpg", ".jpeg", ".jpe", ".jfif", ".png"});
}

bool is_named_unreadable(const std::string& name) {
  return has_extension(
      name, {".avif", ".bmp", ".gif", ".heic", ".heif", ".jxl", ".pgm", ".ppm", ".tif", ".tiff", ".webp"});
}

}  // namespace

Entries::Entries(const fs::path& folder) {
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    std::string name = entry.path().filename();
    if (is_litter(name)) continue;
    if (std::error_code broken; entry.is_directory(broken)) {
      folders.push_back(std::move(name));
    } else if (is_named_readable(name)) {
      images.push_back(std::move(name));
    } else if (broken && entry.is_symlink()) {
      throw InputError(fmt::format("{} is a broken link", entry.path().string()));
    } else if (is_named_unreadable(name)) {
      unreadable.push_back(std::move(name));
    }
  }
  if (error) throw InputError(fmt::format("cannot read the folder {}: {}", folder.string(), error.message()));
  for (Names* names : {&folders, &images, &unreadable}) std::ranges::sort(*names);
}

// What cannot be seen into may hold images.
bool holds_other_things(const fs::path& folder) {
  bool has_files = false;
  std::error_code error;
  for (fs::recursive_directory_iterator at(folder, error), end; !error && at != end; at.increment(error)) {
    const std::string name = at->path().filename();
    if (is_litter(name)) {
      at.disable_recursion_pending();
    } else if (is_named_readable(name) || is_named_unreadable(name) || at->is_symlink()) {
      return false;
    } else {
      has_files |= at->is_regular_file() && name != "Thumbs.db" && name != "desktop.ini";
    }
  }
  return has_files && !error;
}

void ImageCollector::walk(const fs::path& folder, std::vector<fs::path> above, Names& paths) {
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
  const std::string start = folder / "";
  for (const std::string& name : entries.images) paths.push_back(start + name);
  for (const std::string& name : entries.folders) walk(folder / name, above, paths);
}

std::vector<std::vector<ImageCollector::Image>> ImageCollector::collect(const fs::path& parent,
                                                                        const Names& folders) {
  Names paths;
  std::vector<size_t> ends;
  for (const std::string& name : folders) {
    walk(parent / name, {}, paths);
    ends.push_back(paths.size());
  }
  const std::vector<Inspection> findings = inspector_(paths);
  std::vector<std::vector<Image>> images(folders.size());
  for (size_t folder = 0, i = 0; folder < folders.size(); ++folder) {
    for (; i < ends[folder]; ++i) {
      if (findings[i].verdict == Inspection::Damaged) damaged_.push_back(paths[i]);
      if (findings[i].verdict == Inspection::OtherFormat) {
        unreadable_.add(paths[i]);
      } else {
        images[folder].push_back({std::move(paths[i]), findings[i].bytes});
      }
    }
  }
  return images;
}

Names ImageCollector::finish() const {
  if (damaged_.size() == 1) throw InputError(damage_of(damaged_[0]));
  if (!damaged_.empty()) {
    std::string text = fmt::format("{} images are damaged: replace or remove them", damaged_.size());
    for (size_t i = 0; i < std::min(damaged_.size(), kMostNamed); ++i)
      text += "\n  " + damage_of(damaged_[i]);
    throw InputError(text + (damaged_.size() > kMostNamed ? "\n  and more" : ""));
  }
  Names notes;
  for (const auto& [skipped, why] :
       {std::pair(loose_, "in no class folder"), {unreadable_, "neither JPEG nor PNG"}}) {
    if (skipped.count == 0) continue;
    notes.push_back(fmt::format("Skipping {} image{} {}, such as {}", skipped.count,
                                skipped.count == 1 ? " that is" : "s that are", why, skipped.first.string()));
  }
  return notes;
}

FoundImages find_images(const fs::path& folder) {
  ImageCollector collector([](const Names& paths) {
    std::vector<Inspection> findings(paths.size());
    std::ranges::transform(paths, findings.begin(), inspect);
    return findings;
  });
  auto images = collector.collect({}, {folder});
  FoundImages found{.notes = collector.finish()};
  for (auto& image : images[0]) found.paths.push_back(std::move(image.path));
  if (found.paths.empty()) throw InputError(folder.string() + " holds no JPEG or PNG image");
  return found;
}

}  // namespace lockstep::data
