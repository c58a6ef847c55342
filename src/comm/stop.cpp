#include "lockstep/stop.h"

#include <ATen/ops/from_blob.h>

#include <atomic>

namespace lockstep {
namespace {

std::atomic<int> last_signal = 0;

}  // namespace

StopSignal::StopSignal() {
  struct sigaction action = {};
  action.sa_handler = [](int signal) { last_signal = signal; };
  action.sa_flags = SA_RESTART;
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &action, &previous_[i]);
}

StopSignal::~StopSignal() {
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &previous_[i], nullptr);
  last_signal = 0;
}

int StopSignal::received() const { return last_signal; }

int StopSignal::agreed(const Group& group) const {
  int32_t signal = received();
  group.all_reduce(at::from_blob(&signal, {1}, at::kInt), ReduceOp::Max);
  return signal;
}

}  // namespace lockstep
