// LibTorch's profiling callbacks see every node of every backward pass. They carry no state of their own, so
// one callback serves all watches.

#include "parallel/stranger_watch.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <mutex>

#include "parallel/replica.h"

namespace lockstep::parallel {
namespace {

namespace autograd = torch::autograd;

struct Watches {
  std::mutex mutex;
  std::vector<const std::function<void()>*> checks;
  at::CallbackHandle callback = 0;
};

Watches& watches() {
  static auto* all = new Watches;  // a watch may be a static object too
  return *all;
}

std::unique_ptr<at::ObserverContext> on_node(const at::RecordFunction& /*record*/) {
  thread_local int last_pass = -1;
  const auto* leaf = dynamic_cast<autograd::AccumulateGrad*>(autograd::get_current_node().get());
  if (leaf == nullptr || Replica::of(leaf->variable) != nullptr) return nullptr;
  const int pass = autograd::get_current_graph_task_id();
  if (std::exchange(last_pass, pass) == pass) return nullptr;
  autograd::Engine::get_default_engine().queue_callback([] {
    const std::lock_guard lock(watches().mutex);
    for (const auto* check : watches().checks) (*check)();
  });
  return nullptr;
}

}  // namespace

StrangerWatch::StrangerWatch(std::function<void()> check) : check_(std::move(check)) {
  const std::lock_guard lock(watches().mutex);
  if (watches().checks.empty()) {
    watches().callback = at::addGlobalCallback(
        at::RecordFunctionCallback(on_node).scopes({at::RecordScope::BACKWARD_FUNCTION}));
  }
  watches().checks.push_back(&check_);
}

StrangerWatch::~StrangerWatch() {
  const std::lock_guard lock(watches().mutex);
  std::erase(watches().checks, &check_);
  if (watches().checks.empty()) at::removeCallback(watches().callback);
}

}  // namespace lockstep::parallel
