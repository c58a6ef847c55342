// A checkpoint is built in a hidden folder, synced, and renamed into place. One that is pruned takes the
// hidden name again before it is emptied. So whatever has a checkpoint's name was once whole.

#include "checkpoint/folder.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <zlib.h>

#include <charconv>
#include <future>

#include "lockstep/file_lock.h"
#include "support/arithmetic.h"
#include "support/atomic_file.h"

namespace lockstep::checkpoint {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int kVersion = 1;
constexpr std::string_view kPrefix = "step-";
constexpr const char* kManifest = "manifest.json";
constexpr const char* kPartial = ".partial";
constexpr uint64_t kMostManifestBytes = 100'000'000;
constexpr int kDeepestManifest = 32;
// A piece stays in the cache between its reading and its checksum.
constexpr uint64_t kPieceBytes = 256 << 10, kLeastStretch = 4 << 20, kMostReaders = 8;

std::string name_of(int64_t step, int64_t repeat) {
  return fmt::format("{}{:09}{}", kPrefix, step, repeat > 1 ? fmt::format("-{}", repeat) : "");
}

uLong extend_crc(uLong crc, std::string_view bytes) {
  return crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

// A failure to read says nothing about the content, so it is not damage.
void read_pieces(const fs::path& path, uint64_t begin, uint64_t end, const auto& take) {
  const std::string action = "read " + path.string();
  const Descriptor file(checked(open(path.c_str(), O_RDONLY | O_CLOEXEC), action));
  std::string piece(std::min(kPieceBytes, end - begin), '\0');
  while (const size_t count = checked(
             TEMP_FAILURE_RETRY(pread(file.get(), piece.data(), std::min(kPieceBytes, end - begin), begin)),
             action)) {
    take(std::string_view(piece.data(), count));
    begin += count;
  }
}

// A large file's stretches are read on a thread each.
std::string crc_of(const fs::path& path) {
  const uint64_t size = fs::file_size(path), stretch = std::max(kLeastStretch, divide_up(size, kMostReaders));
  std::vector<std::future<uLong>> crcs;
  for (uint64_t begin = 0; begin < size; begin += stretch) {
    crcs.push_back(std::async(begin == 0 ? std::launch::deferred : std::launch::async, [&, begin] {
      uLong crc = 0;
      read_pieces(path, begin, std::min(begin + stretch, size),
                  [&](std::string_view piece) { crc = extend_crc(crc, piece); });
      return crc;
    }));
  }
  uLong crc = 0;
  for (size_t i = 0; i < crcs.size(); ++i)
    crc = crc32_combine(crc, crcs[i].get(), std::min(stretch, size - i * stretch));
  return fmt::format("{:08x}", crc);
}

// The manifest's first line, which holds the checksum of all that follows it.
std::string seal_for(std::string_view rest) {
  return fmt::format("{{\"crc32\": \"{:08x}\",\n", extend_crc(0, rest));
}

uint64_t size_of(const fs::path& file) {
  if (!fs::is_regular_file(file)) throw Damage(file.filename().string() + " is missing");
  return fs::file_size(file);
}

json read_manifest(const fs::path& checkpoint) {
  const uint64_t size = size_of(checkpoint / kManifest);
  if (size > kMostManifestBytes) throw Damage("its manifest is too large");
  std::string text;
  read_pieces(checkpoint / kManifest, 0, size, [&](std::string_view piece) { text += piece; });
  json manifest = json::parse(text, [](int depth, json::parse_event_t, const json&) {
    if (depth > kDeepestManifest) throw Damage("its manifest is nested too deeply");
    return true;
  });
  if (const auto version = manifest.at("version").get<int64_t>(); version > kVersion) {
    throw InputError(fmt::format(
        "{} has version {} of the checkpoint format, and this Lockstep reads up to {}: use a newer Lockstep",
        checkpoint.string(), version, kVersion));
  }
  if (!text.starts_with(seal_for(std::string_view(text).substr(text.find('\n') + 1))))
    throw Damage("its manifest fails its checksum");
  return manifest;
}

}  // namespace

std::vector<Entry> list_checkpoints(const fs::path& folder) {
  std::vector<Entry> entries;
  if (!fs::is_directory(folder)) return entries;
  for (const auto& item : fs::directory_iterator(folder)) {
    const std::string name = item.path().filename();
    if (!name.starts_with(kPrefix)) continue;
    Entry entry{.path = item.path()};
    const char* end = name.data() + name.size();
    const char* rest = std::from_chars(name.data() + kPrefix.size(), end, entry.step).ptr;
    if (rest != end) std::from_chars(rest + 1, end, entry.repeat);
    if (name == name_of(entry.step, entry.repeat)) entries.push_back(std::move(entry));
  }
  std::ranges::sort(entries, std::greater(),
                    [](const Entry& entry) { return std::pair(entry.step, entry.repeat); });
  return entries;
}

json verified_manifest(const fs::path& checkpoint) try {
  json manifest = read_manifest(checkpoint);
  for (const auto& [name, file] : manifest.at("files").items()) {
    if (fs::path(name).has_parent_path()) throw Damage("its manifest lists a file in another folder");
    if (const auto bytes = file.at("bytes").get<uint64_t>(); size_of(checkpoint / name) != bytes)
      throw Damage(fmt::format("{} has {} bytes, not {}", name, size_of(checkpoint / name), bytes));
    if (file.at("crc32") != crc_of(checkpoint / name)) throw Damage(name + " fails its checksum");
  }
  return manifest;
} catch (const json::exception&) {
  throw Damage("its manifest is malformed");
}

fs::path set_aside(const fs::path& checkpoint) {
  fs::path aside = checkpoint.string() + ".damaged";
  for (int number = 2; fs::exists(aside); ++number)
    aside = fmt::format("{}.damaged-{}", checkpoint.string(), number);
  fs::rename(checkpoint, aside);
  return aside;
}

Folder::Folder(fs::path path) : path_(std::move(path)) {
  std::error_code error;
  if (fs::create_directories(path_, error)) sync_folder(path_ / "..");
  if (error) throw InputError(fmt::format("cannot make the folder {}: {}", path_.string(), error.message()));
  const fs::path lock = path_ / ".lock";
  lock_ =
      Descriptor(checked(open(lock.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666), "write " + lock.string()));
  if (!lock_file(lock_.get()))
    throw InputError(
        fmt::format("another job is writing checkpoints to {}: choose another folder", path_.string()));
  clear_debris();
}

fs::path Folder::begin() const {
  clear_debris();
  fs::create_directory(path_ / kPartial);
  return path_ / kPartial;
}

void Folder::commit(int64_t step, json manifest) const {
  for (const auto& file : fs::directory_iterator(path_ / kPartial))
    manifest["files"][file.path().filename()] = {{"bytes", file.file_size()}, {"crc32", crc_of(file.path())}};
  manifest["version"] = kVersion;
  const std::string rest = manifest.dump(1).substr(std::strlen("{\n")) + '\n';
  AtomicFile file(path_ / kPartial / kManifest);
  file.write(seal_for(rest) + rest);
  file.commit();

  const auto earlier = list_checkpoints(path_);
  const int64_t repeat = !earlier.empty() && earlier[0].step == step ? earlier[0].repeat + 1 : 1;
  fs::rename(path_ / kPartial, path_ / name_of(step, repeat));
  sync_folder(path_);
}

void Folder::prune(int keep) const {
  for (auto entries = list_checkpoints(path_); std::ssize(entries) > keep; entries.pop_back()) {
    fs::rename(entries.back().path, path_ / kPartial);
    clear_debris();
  }
}

void Folder::clear_debris() const { fs::remove_all(path_ / kPartial); }

}  // namespace lockstep::checkpoint
