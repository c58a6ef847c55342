#include "replay/draw.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/CPUAllocator.h>

#include "kernels/bernoulli.h"

namespace lockstep::replay {

c10::Storage Draw::operator()() const {
  c10::Storage mask(c10::Storage::use_byte_size_t(), count, c10::GetCPUAllocator(), /*resizable=*/true);
  auto* cpu = at::check_generator<at::CPUGeneratorImpl>(generator);
  const std::lock_guard lock(cpu->mutex_);
  at::mt19937 engine = cpu->engine();
  at::mt19937_data_pod data = engine.data();
  // The engine counts one more word as left than it has.
  constexpr size_t kAll = kernels::kTwisterWords + 1;
  data.next_ = kernels::draw_bernoulli(data.state_, kAll - data.left_, p,
                                       static_cast<bool*>(mask.mutable_data()), count);
  data.left_ = static_cast<int>(kAll - data.next_);
  engine.set_data(data);
  cpu->set_engine(engine);
  return mask;
}

}  // namespace lockstep::replay
