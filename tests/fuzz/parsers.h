#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>

namespace lockstep::testing {

/// Gives any bytes to a parser, by way of files in an empty folder if it reads files. It may refuse them with
/// an Error, and must not fail in any other way.
using Parse = std::function<void(const std::string& bytes, const std::filesystem::path& folder)>;

const std::map<std::string, Parse>& parsers();

}  // namespace lockstep::testing
