#include "fuzz/parsers.h"

#include <fmt/format.h>
#include <zlib.h>

#include <fstream>
#include <sstream>

#include "checkpoint/folder.h"
#include "cluster/node_list.h"
#include "data/formats.h"
#include "journal/report.h"
#include "lockstep/checkpoint.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;

fs::path written(const fs::path& path, std::string_view bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

// The first byte is the length of the labels' file, and the images follow that.
void parse_idx(const std::string& bytes, const fs::path& folder) {
  if (bytes.empty()) return;
  const size_t cut = std::min<size_t>(bytes.size(), 1 + static_cast<uint8_t>(bytes[0]));
  for (const std::string split : {"train", "t10k"}) {
    written(folder / (split + "-labels-idx1-ubyte"), bytes.substr(1, cut - 1));
    written(folder / (split + "-images-idx3-ubyte"), bytes.substr(cut));
  }
  data::read_idx(folder, std::nullopt);
}

void parse_cifar(const std::string& bytes, const fs::path& folder) {
  data::read_cifar(written(folder / "cifar-100-binary.tar.gz", bytes), std::nullopt);
}

void parse_safetensors(const std::string& bytes, const fs::path& folder) {
  const fs::path file = written(folder / "model.safetensors", bytes);
  read_metadata(file);
  read_safetensors(file);
}

// The bytes follow a line with their checksum, which a fuzzer would never guess.
void parse_manifest(const std::string& bytes, const fs::path& folder) {
  const uLong crc = crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
  written(folder / "manifest.json", fmt::format("{{\"crc32\": \"{:08x}\",\n{}", crc, bytes));
  written(folder / "empty", "");
  checkpoint::verified_manifest(folder);
}

void parse_journal(const std::string& bytes, const fs::path& /*folder*/) {
  std::istringstream lines(bytes);
  if (const auto history = journal::read_history(lines); !history.attempts.empty())
    journal::report("", history);
}

}  // namespace

const std::map<std::string, Parse>& parsers() {
  static const std::map<std::string, Parse> all = {
      {"idx", parse_idx},
      {"cifar", parse_cifar},
      {"safetensors", parse_safetensors},
      {"manifest", parse_manifest},
      {"journal", parse_journal},
      {"nodes", [](const std::string& bytes, const fs::path&) { cluster::expand_node_list(bytes); }},
      {"tasks", [](const std::string& bytes, const fs::path&) { cluster::expand_task_counts(bytes); }}};
  return all;
}

}  // namespace lockstep::testing

// libFuzzer's entry. scripts/fuzz runs it in an empty folder.
extern "C" int LLVMFuzzerTestOneInput(const char* bytes,
                                      size_t size) {  // NOLINT(readability-identifier-naming)
  static const auto& parse = lockstep::testing::parsers().at(std::getenv("PARSER"));
  try {
    parse({bytes, size}, ".");
  } catch (const lockstep::Error&) {
    return 0;
  }
  return 0;
}
