#pragma once

#include "replay/player.h"
#include "replay/program.h"

namespace lockstep::replay {

/// A recording that came to one program, with where its ports and results come from, so that it can run again
/// without the host code.
class Shortcut {
 public:
  /// Nothing if the host code has done more than fill one tape, or has kept a tensor other than `results`.
  static std::optional<Shortcut> of(std::shared_ptr<Program> program, const Tape& tape,
                                    std::span<const Port> ports, const Recorder::Events& events,
                                    const Tensors& inputs, const Tensors& results);

  /// False if a tensor that it reads has been dropped or resized since.
  bool is_current() const;
  Tensors run(const Tensors& inputs, Workspace& workspace) const;

  bool operator==(const Shortcut&) const = default;

 private:
  struct Source {
    enum class Kind { Temporary, Input, Mask, Lasting, Output };

    Kind kind = Kind::Temporary;
    /// Which input or mask.
    size_t index = 0;
    /// For an input, the offset is from its first element.
    int64_t byte_offset = 0;
    int64_t bytes = 0;
    /// Held weakly, which also keeps another storage from taking its address.
    c10::weak_intrusive_ptr<c10::StorageImpl> lasting{c10::intrusive_ptr<c10::StorageImpl>()};

    bool operator==(const Source&) const = default;
  };

  struct Result {
    /// The buffer that it lies in, or -1 if it is undefined.
    int buffer = -1;
    int64_t byte_offset = 0;
    at::Tensor form;

    bool operator==(const Result& other) const {
      return buffer == other.buffer && byte_offset == other.byte_offset;
    }
  };

  std::shared_ptr<Program> program_;
  std::vector<Draw> draws_;
  std::vector<Source> sources_;
  std::vector<Result> results_;
};

}  // namespace lockstep::replay
