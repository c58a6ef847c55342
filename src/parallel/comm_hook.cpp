#include "lockstep/comm_hook.h"

#include <ATen/ATen.h>

namespace lockstep {

CommHook bf16_between_hosts(const Group& group) {
  if (group.host_count() == 1) return {};
  const Group host = group.split(group.host());
  // With one rank a host, a group sends 16-bit numbers as they are.
  const Group leaders = group.split(host.rank() == 0 ? 0 : 1 + group.host());
  return [host, leaders](const Group& all, const at::Tensor& gradients) {
    if (gradients.is_complex() || gradients.itemsize() <= 2) return all.all_reduce(gradients, ReduceOp::Avg);
    host.reduce(gradients);
    if (host.rank() == 0) {
      const at::Tensor narrow = gradients.div_(all.size()).to(at::kBFloat16);
      leaders.all_reduce(narrow);
      gradients.copy_(narrow);
    }
    host.broadcast(gradients);
  };
}

}  // namespace lockstep
