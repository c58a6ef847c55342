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

/// The same on the meta device: their shapes and dtypes, with no values read.
NamedTensors read_shapes(const std::filesystem::path& path);

/// The text in a safetensors file's header, but for the entry "format". Reads no tensor.
Metadata read_metadata(const std::filesystem::path& path);

/// After synchronize(), rank 0 writes the parameters and buffers under PyTorch's names. If it fails, every
/// rank gets its error. Collective: for one rank to save alone, pass Group(). A model that is sharded or in
/// stages needs all its ranks, and passes through rank 0 one tensor at a time.
void save(const Group& group, const Model& model, const std::filesystem::path& path,
          const Metadata& metadata = {});

struct LoadOptions {
  /// Names to leave out, of the file and of the model alike, such as those of a new head.
  std::function<bool(const std::string& name)> skip;
};

/// Loads every parameter and buffer, or none: names and shapes must match, but for a "module." before all
/// names. A tied tensor needs only one of its names. Each rank that calls this reads the file, one tensor at
/// a time, and keeps what it holds of each.
void load(const Model& model, const std::filesystem::path& path, const LoadOptions& options = {});

}  // namespace lockstep
