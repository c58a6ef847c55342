#pragma once

#include "checkpoint/safetensors.h"
#include "parallel/piece.h"

namespace lockstep::checkpoint {

/// What one rank has of a tensor of a file.
struct Share {
  std::string name;
  parallel::Piece place;
  /// In one dimension.
  at::Tensor values;
  /// Whether it is an error if another rank has other values for the same range.
  bool must_agree = false;

  /// A view of what this rank holds of `tensor`.
  static Share of(std::string name, const at::Tensor& tensor) {
    return {std::move(name), parallel::place_of(tensor), parallel::memory_of(tensor)};
  }
};

/// The shares of a model's parameters and buffers.
std::vector<Share> shares_of(const Model& model, bool parameters_must_agree);

/// A file's tensors, which lie in ranges on any ranks. Of equal ranges, the lowest rank's counts.
class Assembly {
 public:
  /// Throws an InputError on every rank if ranges are missing, or differ though they must agree. Collective.
  Assembly(Group group, std::vector<Share> shares);

  /// Rank 0 collects and writes one tensor at a time. Its error reaches every rank. Collective.
  void write(const std::filesystem::path& path, const Metadata& metadata = {}) const;

 private:
  struct Range {
    int rank;
    int64_t begin, count;
    uint64_t checksum;
  };
  struct Whole {
    std::string name;
    at::Tensor form;
    std::vector<Range> ranges;
    at::Tensor own;
  };

  static void choose_ranges(Whole& whole);
  at::Tensor collect(const Whole& whole) const;

  Group group_;
  std::vector<Whole> wholes_;
};

/// Rank 0's tensor, on every rank. The others need only its form. Collective.
at::Tensor fetch(const Group& group, const Lazy& tensor);

}  // namespace lockstep::checkpoint
