#pragma once

#include <filesystem>
#include <string>

#include "lockstep/error.h"

namespace lockstep {

/// Fetches `url` to `path`, unless that exists. The file appears whole and verified, or not at all, and of
/// several processes only one fetches it. `digest` is its MD5 or SHA-256 in hex. If that is empty, the one
/// that a model hub states is used.
void download(const std::string& url, const std::filesystem::path& path, const std::string& digest);

/// The folder of "mnist", "fashion-mnist" or "cifar10" in the cache, downloaded if need be. Any other name,
/// or one that exists as a path, is returned as it is.
std::filesystem::path fetch_data(const std::filesystem::path& name);

/// The safetensors file of a model on the Hugging Face Hub, such as "timm/resnet18.a1_in1k", downloaded to
/// the cache if need be. A path is returned as it is, and a folder as its model.safetensors.
std::filesystem::path fetch_weights(const std::string& name);

}  // namespace lockstep
