// What a group does while its caller goes on: messages, and tasks.

#include <c10/core/InferenceMode.h>

#include "comm/engine.h"
#include "comm/tensors.h"
#include "device/streams.h"
#include "lockstep/group.h"

namespace lockstep {
namespace {

using comm::Engine;
using shm::Operation;

// Messages go through the host's memory also from a GPU, as NCCL has neither tags nor a receive from any
// rank.
struct Message {
  Message(Engine& engine, Operation operation, const at::Tensor& tensor, int peer, int tag, bool will_wait) {
    request->call = {.operation = operation, .root = peer, .detail = static_cast<uint32_t>(tag)};
    comm::Arguments arguments(request->call, engine.size());
    const bool is_send = operation == Operation::Send;
    if (is_send || peer != kAnySource) arguments.rank(peer, is_send ? "destination" : "source");
    request->peer.store(peer, std::memory_order_relaxed);
    request->buffer = arguments.one(tensor, is_send ? comm::Use::Read : comm::Use::Write);
    request->call.count = tensor.numel();
    delivery = arguments.take_deliveries();
    if (!will_wait) request->owner = std::make_shared<c10::Storage>(arguments.storage_of(tensor));
    engine.start(request, will_wait);
    if (!will_wait) return;
    engine.mailbox().wait(*request, std::nullopt);
    deliver();
  }

  void deliver() {
    if (delivery) std::exchange(delivery, {})();
  }

  shm::RequestPtr request = std::make_shared<shm::Request>();
  std::function<void()> delivery;
};

class MessageWork final : public Work::State {
 public:
  MessageWork(std::shared_ptr<Engine> engine, Message message)
      : engine_(std::move(engine)), message_(std::move(message)) {}

  bool is_completed() override {
    try {
      return engine_->mailbox().test(*message_.request) && (message_.deliver(), true);
    } catch (const CommError&) {
      return true;
    }
  }
  void wait(std::optional<std::chrono::milliseconds> timeout) override {
    engine_->mailbox().wait(*message_.request, timeout);
    message_.deliver();
  }
  int source_rank() const override {
    return message_.request->call.operation == Operation::Recv ? message_.request->peer.load() : -1;
  }

 private:
  std::shared_ptr<Engine> engine_;
  Message message_;
};

// A task that puts its work on a stream of its own.
struct Detour {
  Detour(std::function<void()> task, at::Device device)
      : task(std::move(task)),
        origin(device::current_stream(device)),
        start(device::event_on(origin)),
        done(device.type()) {}
  Detour(const Detour&) = delete;
  // The task's tensors are about to be freed for the stream that they came from.
  ~Detour() { done.block(origin); }

  void run() {
    const c10::Stream own = device::spare_stream(origin.device(), /*urgent=*/true);
    const c10::StreamGuard on_it(own);
    start.block(own);
    task();
    done.record(own);
  }

  std::function<void()> task;
  c10::Stream origin;
  c10::Event start, done;
};

class DetourWork final : public Work::State {
 public:
  DetourWork(Work launch, std::shared_ptr<Detour> detour)
      : launch_(std::move(launch)), detour_(std::move(detour)) {}

  bool is_completed() override { return launch_.is_completed() && detour_->done.query(); }
  void wait(std::optional<std::chrono::milliseconds> timeout) override {
    launch_.wait(timeout);
    detour_->done.block(device::current_stream(detour_->origin.device()));
  }

 private:
  Work launch_;
  std::shared_ptr<Detour> detour_;
};

}  // namespace

Work Group::async(std::function<void()> collectives) const {
  const replay::Pause pause;
  return engine_->sequencer().submit([collectives = std::move(collectives),
                                      grad = c10::GradMode::is_enabled(),
                                      inference = c10::InferenceMode::is_enabled()] {
    const c10::InferenceMode inference_mode(inference);
    const c10::AutoGradMode grad_mode(grad);
    collectives();
  });
}

Work Group::async(std::function<void()> collectives, at::Device device) const {
  if (device.is_cpu()) return async(std::move(collectives));
  const replay::Pause pause;
  const auto detour = std::make_shared<Detour>(std::move(collectives), device);
  return Work(std::make_shared<DetourWork>(async([detour] { detour->run(); }), detour));
}

void Group::send(const Tensor& tensor, int destination, int tag) const {
  const Message message(*engine_, Operation::Send, tensor, destination, tag, /*will_wait=*/true);
}

int Group::recv(const Tensor& tensor, int source, int tag) const {
  return Message(*engine_, Operation::Recv, tensor, source, tag, /*will_wait=*/true).request->peer;
}

Work Group::isend(const Tensor& tensor, int destination, int tag) const {
  Message message(*engine_, Operation::Send, tensor, destination, tag, /*will_wait=*/false);
  return message.request->done ? Work() : Work(std::make_shared<MessageWork>(engine_, std::move(message)));
}

Work Group::irecv(const Tensor& tensor, int source, int tag) const {
  return Work(std::make_shared<MessageWork>(
      engine_, Message(*engine_, Operation::Recv, tensor, source, tag, /*will_wait=*/false)));
}

}  // namespace lockstep
