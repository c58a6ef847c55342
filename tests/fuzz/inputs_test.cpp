// inputs/PARSER/ holds the fuzzers' sound seeds, and each input that has once broken a parser.

#include <gtest/gtest.h>

#include <fstream>

#include "fuzz/parsers.h"
#include "lockstep/error.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;

TEST(Parsers, TakeTheSoundInputsAndRefuseTheUnsoundWithAnError) {
  const fs::path folder = fs::temp_directory_path() / ("lockstep-parsers-" + std::to_string(getpid()));
  fs::create_directory(folder);
  for (const auto& [name, parse] : parsers()) {
    for (const auto& entry : fs::directory_iterator(fs::path(LOCKSTEP_FUZZ_INPUTS) / name)) {
      const fs::path& input = entry.path();
      std::ifstream file(input, std::ios::binary);
      const std::string bytes(std::istreambuf_iterator<char>(file), {});
      if (input.filename().string().starts_with("sound")) {
        EXPECT_NO_THROW(parse(bytes, folder)) << input;
      } else {
        EXPECT_THROW(parse(bytes, folder), Error) << input;
      }
    }
  }
  fs::remove_all(folder);
}

}  // namespace
}  // namespace lockstep::testing
