#pragma once

#include <c10/core/AutogradState.h>

#include <functional>
#include <span>

#include "replay/random.h"
#include "replay/signature.h"
#include "replay/tape.h"

namespace lockstep::replay {

/// The memory that a tape's buffer stands for.
struct Port {
  c10::Storage storage;
  int64_t byte_offset = 0;
};

/// The first bytes of a port, sealed or not.
at::Tensor bytes_of(const Port& port, int64_t count);

/// While it lives, this thread's operations go onto a tape, from a dispatcher fallback below autograd. Their
/// results are tensors with sealed storages and no memory, until flush() has had the tape run.
class Recorder {
 public:
  /// Runs a tape, given a port for each buffer. It must give memory to the storages of the outputs.
  using Run = std::function<void(Tape, std::span<const Port>)>;

  /// What has happened apart from deferred operations.
  struct Events {
    /// The first operation for which the tape had to run early, or empty.
    std::string divider;
    /// Whether more was done than the draws and the last tape, such as a change to the generator's state.
    bool unrepeatable = false;
    /// Whether anything was done that undo() cannot take back.
    bool irreversible = false;
    std::vector<std::pair<Draw, c10::weak_intrusive_ptr<c10::StorageImpl>>> draws;
  };

  /// Whether another library has not taken the dispatch key.
  static bool is_available();

  /// Only operations on `device` are deferred, which becomes any GPU that one uses. Host code may reach the
  /// memory of `inputs` no more than that of results.
  Recorder(Signatures& signatures, at::Device& device, Run run, std::span<const at::Tensor> inputs);
  Recorder(const Recorder&) = delete;
  /// Drops what is still deferred.
  ~Recorder();

  /// Runs what is deferred, for the last time.
  void finish();
  /// Drops what is deferred, and restores the default generator and what earlier flushes have written.
  void undo();

  const Events& events() const { return events_; }

 private:
  friend class Pause;

  static void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack);
  bool defer(std::shared_ptr<const Signature> signature, Stack& stack);
  bool draw_mask(Stack& stack);
  void make_way_for(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);
  int add(const Buffer& buffer, Port port);
  std::optional<Place> place_of(const at::Tensor& tensor, bool written);
  void guard(const at::Tensor& tensor, bool written);
  bool depends_on_tape(const at::Tensor& tensor) const;
  void divide(const std::string& reason);
  void flush();
  void clear();

  Signatures& signatures_;
  Run run_;
  Tape tape_;
  std::vector<Port> ports_;
  std::vector<bool> written_;
  ska::flat_hash_map<const c10::StorageImpl*, c10::SmallVector<int, 1>> buffers_of_;
  std::vector<c10::Storage> inputs_, sealed_;
  Events events_;
  at::Device& device_;
  RandomStreams random_;
  std::vector<std::pair<at::Tensor, at::Tensor>> earlier_values_;
  c10::impl::IncludeDispatchKeyGuard include_;
  // Backward must stay on this thread.
  bool was_multithreaded_ = c10::AutogradState::get_tls_state().get_multithreading_enabled();
};

}  // namespace lockstep::replay
