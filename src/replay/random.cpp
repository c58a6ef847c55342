#include "replay/random.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include "kernels/bernoulli.h"

namespace lockstep::replay {
namespace {

at::Generator cpu_generator() { return at::detail::getDefaultCPUGenerator(); }

uint64_t cpu_position() {
  const at::mt19937_data_pod data = cpu_generator().get<at::CPUGeneratorImpl>()->engine().data();
  return c10::get_hash(data.seed_, data.left_, data.state_[0], data.state_[1]);
}

}  // namespace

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

RandomStreams::RandomStreams() : cpu_start_(cpu_generator().get_state()), cpu_expected_(cpu_position()) {}

void RandomStreams::watch(at::Device device) {
  gpu_ = at::globalContext().defaultGenerator(device);
  gpu_start_ = gpu_expected_ = gpu_position();
}

c10::Storage RandomStreams::draw(const Draw& draw) {
  disturbed_ |= draw.generator != cpu_generator() || cpu_position() != cpu_expected_;
  c10::Storage mask = draw();
  cpu_expected_ = cpu_position();
  return mask;
}

bool RandomStreams::can_defer() const { return !first_deferred_ || gpu_position() == gpu_expected_; }

void RandomStreams::defer(uint64_t advance) {
  const Position now = gpu_position();
  disturbed_ |= now != gpu_expected_;
  first_deferred_ = first_deferred_.value_or(now);
  move_gpu_to(gpu_expected_ = {now.seed, now.offset + advance});
}

void RandomStreams::catch_up(const std::function<void()>& run) {
  if (!first_deferred_) return run();
  const auto go_back = c10::make_scope_exit([&, now = gpu_position()] { move_gpu_to(now); });
  move_gpu_to(*std::exchange(first_deferred_, std::nullopt));
  run();
}

bool RandomStreams::was_disturbed() {
  return disturbed_ || cpu_position() != cpu_expected_ || (gpu_.defined() && gpu_position() != gpu_expected_);
}

void RandomStreams::restore() {
  cpu_generator().set_state(cpu_start_);
  if (gpu_.defined()) move_gpu_to(gpu_start_);
}

RandomStreams::Position RandomStreams::gpu_position() const {
  return {gpu_.current_seed(), gpu_.get_offset()};
}

void RandomStreams::move_gpu_to(Position position) {
  gpu_.set_current_seed(position.seed);
  gpu_.set_offset(position.offset);
}

}  // namespace lockstep::replay
