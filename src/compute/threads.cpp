#include "compute/threads.h"

namespace lockstep::compute {

// A team of another size would make the runtime end or start threads. The parts do not depend on how many of
// them turn up.
void on_team(int threads, int parts, const std::function<void(int)>& body) {
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int part = 0; part < parts; ++part) body(part);
}

}  // namespace lockstep::compute
