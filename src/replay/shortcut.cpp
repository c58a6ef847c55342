#include "replay/shortcut.h"

#include "replay/storage.h"

namespace lockstep::replay {
namespace {

int64_t byte_offset_of(const at::Tensor& tensor) { return tensor.storage_offset() * tensor.element_size(); }

bool lies_within(const Port& port, int64_t bytes, const at::Tensor& tensor) {
  const int64_t start = port.byte_offset - byte_offset_of(tensor);
  return is_same(port.storage, tensor.storage()) && start >= 0 &&
         start + bytes <= extent_of(tensor) * tensor.element_size();
}

}  // namespace

std::optional<Shortcut> Shortcut::of(std::shared_ptr<Program> program, const Tape& tape,
                                     std::span<const Port> ports, const Recorder::Events& events,
                                     const Tensors& inputs, const Tensors& results) {
  using enum Source::Kind;
  if (events.unrepeatable) return std::nullopt;
  Shortcut shortcut;
  shortcut.program_ = std::move(program);
  for (const auto& [draw, mask] : events.draws) shortcut.draws_.push_back(draw);
  for (size_t i = 0; i < ports.size(); ++i) {
    const Port& port = ports[i];
    Source& source = shortcut.sources_.emplace_back();
    if (tape.buffers[i].role == Buffer::Role::Temporary) continue;
    source = {.kind = Output, .byte_offset = port.byte_offset, .bytes = tape.buffers[i].bytes()};
    if (tape.buffers[i].role == Buffer::Role::Output) {
      const auto holders = std::ranges::count_if(results, [&](const at::Tensor& result) {
        return result.defined() && is_same(result.storage(), port.storage);
      });
      if (port.storage.use_count() > static_cast<size_t>(holders) + 1 || holders == 0) return std::nullopt;
      continue;
    }
    const auto input =
        std::ranges::find_if(inputs, [&](const auto& x) { return lies_within(port, source.bytes, x); });
    const auto mask = std::ranges::find_if(events.draws, [&](const auto& draw) {
      return draw.second._unsafe_get_target() == port.storage.unsafeGetStorageImpl();
    });
    if (input != inputs.end()) {
      source.kind = Input, source.index = input - inputs.begin();
      source.byte_offset -= byte_offset_of(*input);
    } else if (mask != events.draws.end()) {
      source.kind = Mask, source.index = mask - events.draws.begin();
    } else {
      source.kind = Lasting, source.lasting = port.storage.getWeakStorageImpl();
    }
  }
  for (const at::Tensor& tensor : results) {
    Result& result = shortcut.results_.emplace_back();
    if (!tensor.defined()) continue;
    const int64_t start = byte_offset_of(tensor);
    const auto port = std::ranges::find_if(ports, [&](const Port& candidate) {
      return is_same(candidate.storage, tensor.storage()) && start >= candidate.byte_offset &&
             start < candidate.byte_offset + tape.buffers[&candidate - ports.data()].bytes();
    });
    if (port == ports.end()) return std::nullopt;
    result = {static_cast<int>(port - ports.begin()), start - port->byte_offset, form_of(tensor)};
  }
  return shortcut;
}

bool Shortcut::is_current() const {
  return std::ranges::all_of(sources_, [](const Source& source) {
    if (source.kind != Source::Kind::Lasting) return true;
    const auto storage = source.lasting.lock();
    return storage && source.byte_offset + source.bytes <= static_cast<int64_t>(storage->nbytes());
  });
}

Tensors Shortcut::run(const Tensors& inputs, Workspace& workspace) const {
  using enum Source::Kind;
  std::vector<c10::Storage> masks;
  masks.reserve(draws_.size());
  for (const Draw& draw : draws_) masks.push_back(draw());
  std::vector<Port> ports(sources_.size());
  for (size_t i = 0; i < ports.size(); ++i) {
    const auto& [kind, index, byte_offset, bytes, lasting] = sources_[i];
    if (kind == Input) ports[i] = {inputs[index].storage(), byte_offset_of(inputs[index]) + byte_offset};
    if (kind == Mask) ports[i] = {masks[index], byte_offset};
    if (kind == Lasting) ports[i] = {c10::Storage(lasting.lock()), byte_offset};
    if (kind == Output) ports[i] = {empty_storage(bytes, program_->device())};
  }
  program_->run(ports, workspace, /*is_whole_step=*/true);
  Tensors results;
  results.reserve(results_.size());
  for (const auto& [buffer, byte_offset, form] : results_) {
    results.push_back(buffer < 0
                          ? at::Tensor()
                          : tensor_on(ports[buffer].storage, form,
                                      (ports[buffer].byte_offset + byte_offset) / form.element_size()));
  }
  return results;
}

}  // namespace lockstep::replay
