#include "model_card.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "lockstep/checkpoint.h"

namespace lockstep::cli {
namespace {

using nlohmann::json;

constexpr const char* kVersion = "1";

}  // namespace

Metadata ModelCard::metadata() const {
  Metadata fields = {{"lockstep", kVersion}, {"model", model}, {"data", data.fingerprint}};
  try {
    if (!data.class_names.empty()) fields["class_names"] = json(data.class_names).dump();
  } catch (const json::type_error&) {
    throw InputError(fmt::format("the name of a class is not UTF-8: rename it among {}", data.class_names));
  }
  if (input) {
    fields["input"] = json{{"channels", input->transform.channels},
                           {"resize", input->transform.resize},
                           {"size", input->transform.size},
                           {"mean", input->normalization.mean},
                           {"std", input->normalization.std}}
                          .dump();
  }
  return fields;
}

ModelCard ModelCard::read(const std::filesystem::path& weights) try {
  Metadata fields = read_metadata(weights);
  if (!fields.contains("lockstep")) return {};
  if (fields["lockstep"] != kVersion)
    throw InputError(fmt::format("{} has metadata of version {:?}, which needs a newer Lockstep",
                                 weights.string(), fields["lockstep"]));
  ModelCard card{.model = fields["model"], .data = {.fingerprint = fields["data"]}};
  if (fields.contains("class_names")) json::parse(fields["class_names"]).get_to(card.data.class_names);
  if (fields.contains("input")) {
    const json input = json::parse(fields["input"]);
    card.input = {{.resize = input.at("resize"), .size = input.at("size"), .channels = input.at("channels")},
                  {input.at("mean"), input.at("std")}};
  }
  return card;
} catch (const json::exception&) {
  throw InputError(fmt::format("{} has malformed metadata", weights.string()));
}

}  // namespace lockstep::cli
