#pragma once

#include <filesystem>

#include "lockstep/model.h"

namespace lockstep {

/// Writes a safetensors file. Equal tensors give equal bytes, whatever their order or strides. The file
/// appears whole and synced to disk, or an earlier one stays.
void write_safetensors(const std::filesystem::path& path, const NamedTensors& tensors,
                       const Metadata& metadata = {});

/// CPU tensors, ordered by name. A file that is damaged, or claims more than it holds, is an InputError.
NamedTensors read_safetensors(const std::filesystem::path& path);

/// The text in a safetensors file's header, but for the entry "format". Reads no tensor.
Metadata read_metadata(const std::filesystem::path& path);

/// After synchronize(), rank 0 writes the parameters and buffers under PyTorch's names. If it fails, every
/// rank gets its error. Collective: for one rank to save alone, pass Group().
void save(const Group& group, const Model& model, const std::filesystem::path& path,
          const Metadata& metadata = {});

/// Loads every parameter and buffer, or none: names and shapes must match, but for a "module." before all
/// names. A tied tensor needs only one of its names. Each rank that calls this reads the file.
void load(const Model& model, const std::filesystem::path& path);

}  // namespace lockstep
