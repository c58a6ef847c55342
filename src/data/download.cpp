#include "lockstep/download.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>

#include <algorithm>
#include <vector>

#include "cluster/environment.h"
#include "data/transfer.h"
#include "support/descriptor.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
namespace env = cluster::env;

struct Published {
  std::string name, address;
  /// With the MD5 that their publishers give.
  std::vector<std::pair<std::string, std::string>> files;
};

const Published kDataSets[] = {
    {"mnist",
     "https://ossci-datasets.s3.amazonaws.com/mnist",
     {{"train-images-idx3-ubyte.gz", "f68b3c2dcbeaaa9fbdd348bbdeb94873"},
      {"train-labels-idx1-ubyte.gz", "d53e105ee54ea40749a09fcbcd1e9432"},
      {"t10k-images-idx3-ubyte.gz", "9fb629c4189551a2d022fa330f9573f3"},
      {"t10k-labels-idx1-ubyte.gz", "ec29112dd5afa0611ce80d1b7f02629c"}}},
    {"fashion-mnist",
     "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
     {{"train-images-idx3-ubyte.gz", "8d4fb7e6c68d591d4c3dfef9ec88bf0d"},
      {"train-labels-idx1-ubyte.gz", "25c81989df183df01b3e8a0aad5dffbe"},
      {"t10k-images-idx3-ubyte.gz", "bef4ecab320f06d8554ea6380940ec79"},
      {"t10k-labels-idx1-ubyte.gz", "bb300cfdad3c16e7a12a480ee83cd310"}}},
    {"cifar10",
     "https://www.cs.toronto.edu/~kriz",
     {{"cifar-10-binary.tar.gz", "c32a1d4ab5d03f1284b67883e8d87530"}}},
};

fs::path cache_folder() {
  if (const auto own = env::get(env::kCache)) return *own;
  if (const auto common = env::get(env::kXdgCache)) return fs::path(*common) / "lockstep";
  if (const auto home = env::get(env::kHome)) return fs::path(*home) / ".cache" / "lockstep";
  throw InputError(fmt::format("set {} to a folder for downloads", env::kCache));
}

std::string joined(std::string base, std::string_view rest) {
  while (base.ends_with('/')) base.pop_back();
  return fmt::format("{}/{}", base, rest);
}

bool is_there(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(fs::symlink_status(path, unreadable));
}

// OWNER/NAME. A mistyped path should be reported as a missing file, and not sent to the hub.
bool is_hub_name(const std::string& name) {
  const auto is_plain = [](const fs::path& part) {
    const std::string& text = part.native();
    return !text.empty() && text[0] != '.' && std::ranges::all_of(text, [](unsigned char letter) {
      return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.';
    });
  };
  const fs::path path = name;
  const std::vector<std::string> endings = {".safetensors", ".pt", ".pth", ".bin", ".ckpt"};
  return std::ranges::distance(path) == 2 && std::ranges::all_of(path, is_plain) &&
         !is_there(*path.begin()) && std::ranges::count(endings, path.extension().string()) == 0;
}

}  // namespace

#ifdef LOCKSTEP_NO_DOWNLOADS
void data::transfer(const std::string& url, const fs::path& path, const std::string& /*digest*/) {
  throw InputError(fmt::format("this Lockstep was built without libcurl: save {} as {}", url, path.string()));
}
#endif

void download(const std::string& url, const fs::path& path, const std::string& digest) {
  if (is_there(path)) return;
  const fs::path folder = fs::absolute(path).parent_path();
  if (std::error_code error; !fs::create_directories(folder, error) && error)
    throw InputError(fmt::format("cannot make the folder {}: {}", folder.string(), error.message()));
  // Where a file system has no locks, each process fetches the file, which is as safe.
  const Descriptor lock(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  flock(lock.get(), LOCK_EX);
  if (!is_there(path)) data::transfer(url, path, digest);
}

fs::path fetch_data(const fs::path& name) {
  const auto* set = std::ranges::find(kDataSets, name.string(), &Published::name);
  if (set == std::end(kDataSets) || is_there(name)) return name;
  const auto mirror = env::get(env::kDataMirror);
  fs::path folder = cache_folder() / "data" / set->name;
  for (const auto& [file, md5] : set->files)
    download(joined(mirror ? joined(*mirror, set->name) : set->address, file), folder / file, md5);
  return folder;
}

fs::path fetch_weights(const std::string& name) {
  constexpr const char* kFile = "model.safetensors";
  if (std::error_code unreadable; fs::is_directory(name, unreadable)) return fs::path(name) / kFile;
  if (!is_hub_name(name)) return name;
  fs::path path = cache_folder() / "hub" / name / kFile;
  download(
      joined(env::get(env::kHubEndpoint).value_or("https://huggingface.co"), name + "/resolve/main/" + kFile),
      path, "");
  return path;
}

}  // namespace lockstep
