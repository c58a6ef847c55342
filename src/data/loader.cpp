// The standard fixes the output of its random engines but not of its distributions or of std::shuffle, so the
// orders are drawn from the engine directly: hosts with different C++ libraries must agree on them.

#include "lockstep/loader.h"

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>

#include <future>
#include <map>
#include <numeric>
#include <random>

#include "lockstep/agreement.h"
#include "support/timeline.h"

namespace lockstep {
namespace {

constexpr int64_t kMostBatchSize = INT32_MAX;
// Batches in the making: one to overlap the step, and one to absorb a slow file.
constexpr int64_t kPrefetched = 2;

std::vector<int64_t> in_order(int64_t size) {
  std::vector<int64_t> order(size);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

std::vector<int64_t> shuffled(int64_t size, uint64_t seed) {
  std::vector<int64_t> order = in_order(size);
  std::mt19937_64 random(seed);
  for (int64_t left = size; left > 1; --left) std::swap(order[left - 1], order[random() % left]);
  return order;
}

// Neighbouring seeds share no epoch's order.
uint64_t seed_of_epoch(uint64_t seed, int64_t epoch) { return std::mt19937_64(seed)() + epoch; }

LoaderPosition start_of_next_epoch(const DistributedSampler& sampler) {
  return {sampler.seed(), sampler.epoch() + 1, 0};
}

thread_local std::weak_ptr<BatchMark> latest_mark;

SamplerOptions with_one_seed(const Group& group, SamplerOptions options) {
  options.seed = options.seed.value_or(at::detail::getDefaultCPUGenerator().current_seed());
  group.broadcast(at::from_blob(&*options.seed, {1}, at::kLong));
  return options;
}

}  // namespace

std::optional<BatchMark> latest_batch() {
  const auto mark = latest_mark.lock();
  return mark ? std::optional(*mark) : std::nullopt;
}

SampleOrder weighted(const std::vector<double>& weights, int64_t count) {
  std::vector<double> bounds(weights.size());
  std::partial_sum(weights.begin(), weights.end(), bounds.begin());
  if (count < 1 || bounds.empty() || !std::isnormal(bounds.back()) || std::ranges::min(weights) < 0) {
    throw InputError("weighted sampling needs a count above 0, and finite weights of 0 or more, not all 0");
  }
  return [bounds = std::move(bounds), count](uint64_t seed) {
    std::mt19937_64 random(seed);
    std::vector<int64_t> order(count);
    for (int64_t& index : order) {
      index = std::ranges::upper_bound(bounds, (random() >> 12) * 0x1p-52 * bounds.back()) - bounds.begin();
    }
    return order;
  };
}

DistributedSampler::DistributedSampler(const Group& group, int64_t size, SamplerOptions options)
    : rank_(group.rank()), ranks_(group.size()), size_(size), options_(std::move(options)) {
  require_same(
      group, "the sampler",
      {fmt::format("{} samples", size), fmt::format("batch_size {}", options_.batch_size),
       fmt::format("shuffle {}", options_.shuffle), fmt::format("drop_last {}", options_.drop_last)});
  if (size < 1) throw InputError("the data set has no samples");
  if (options_.batch_size < 1 || options_.batch_size > kMostBatchSize) {
    throw InputError(
        fmt::format("batch_size is {}, but must be 1 to {}", options_.batch_size, kMostBatchSize));
  }
  options_ = with_one_seed(group, std::move(options_));
  set_epoch(0);
  const size_t checksum = std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(order_.data()), order_.size() * sizeof(int64_t)});
  require_same(group, "the order of samples, which may depend only on its seed,",
               {fmt::format("checksum {:x}", checksum)});
  if (steps() == 0) {
    throw InputError(fmt::format("an epoch has no step: {} samples do not fill {} ranks x batch_size {}",
                                 order_.size(), ranks_, options_.batch_size));
  }
}

void DistributedSampler::set_epoch(int64_t epoch) { seek({seed(), epoch, 0}); }

void DistributedSampler::seek(const LoaderPosition& position) {
  if (position.epoch < 0) throw InputError(fmt::format("there is no epoch {}", position.epoch));
  if (position.epoch != epoch_ || position.seed != seed()) {
    const uint64_t seed = seed_of_epoch(position.seed, position.epoch);
    order_ = options_.order     ? options_.order(seed)
             : options_.shuffle ? shuffled(size_, seed)
                                : in_order(size_);
    options_.seed = position.seed;
    epoch_ = position.epoch;
    first_key_ = std::mt19937_64(~seed)();
  }
  if (position.consumed < 0 || position.consumed > std::ssize(order_)) {
    throw InputError(
        fmt::format("cannot skip {} samples of an epoch of {}", position.consumed, order_.size()));
  }
  skipped_ = position.consumed;
}

int64_t DistributedSampler::steps_after(int64_t consumed) const {
  return (std::ssize(order_) - consumed + (options_.drop_last ? 0 : global_batch() - 1)) / global_batch();
}

LoaderPosition DistributedSampler::position(int64_t steps) const {
  return {seed(), epoch_, std::min<int64_t>(skipped_ + steps * global_batch(), std::ssize(order_))};
}

int64_t DistributedSampler::global_count(int64_t step) const {
  if (step < 0 || step >= steps())
    throw InputError(fmt::format("there is no step {} in an epoch of {}", step, steps()));
  return position(step + 1).consumed - position(step).consumed;
}

int64_t DistributedSampler::place(int64_t step, int rank) const {
  const int64_t count = global_count(step);
  return position(step).consumed + rank * (count / ranks_) + std::min<int64_t>(rank, count % ranks_);
}

at::IntArrayRef DistributedSampler::indices(int64_t step) const {
  const int64_t first = place(step, rank_);
  return at::IntArrayRef(order_).slice(first, place(step, rank_ + 1) - first);
}

uint64_t DistributedSampler::key(int64_t step) const { return first_key_ + place(step, rank_); }

struct Loader::State {
  data::Dataset dataset;
  int ranks;
  std::shared_ptr<DistributedSampler> sampler;
  LoaderPosition next_loop, reached;
  double loss_weight = 1;

  // A loop that is still under way keeps its order.
  void move_sampler(const LoaderPosition& position) {
    if (sampler.use_count() > 1) sampler = std::make_shared<DistributedSampler>(*sampler);
    sampler->seek(position);
  }
};

// The batches that one loop has asked for early, by step. Dropping them waits for their threads.
struct Loader::Ahead {
  std::map<int64_t, std::future<data::Batch>> batches;

  data::Batch take(const data::Dataset& dataset, const DistributedSampler& sampler, int64_t step) {
    batches.erase(batches.begin(), batches.lower_bound(step));
    for (int64_t next = step; next < std::min(step + 1 + kPrefetched, sampler.steps()); ++next) {
      if (batches.contains(next)) continue;
      batches[next] =
          std::async(std::launch::async, [dataset, indices = sampler.indices(next).vec(),
                                          key = sampler.key(next)] { return dataset.fetch(indices, key); });
    }
    return dataset.deliver(batches.extract(step).mapped().get());
  }
};

Loader::Loader(const Mesh& mesh, data::Dataset dataset, SamplerOptions options)
    : Loader(mesh.data(), std::move(dataset), with_one_seed(mesh.world(), std::move(options))) {}

Loader::Loader(const Group& group, data::Dataset dataset, SamplerOptions options) {
  auto sampler = std::make_shared<DistributedSampler>(group, dataset.size(), std::move(options));
  const LoaderPosition start = sampler->position(0);
  state_ = std::make_shared<State>(State{std::move(dataset), group.size(), std::move(sampler), start, start});
}

int64_t Loader::size() const { return state_->sampler->steps_after(0); }
int64_t Loader::samples() const { return state_->dataset.size(); }
int64_t Loader::epoch() const { return state_->next_loop.epoch; }
void Loader::set_epoch(int64_t epoch) { seek({state_->next_loop.seed, epoch, 0}); }
LoaderPosition Loader::position() const { return state_->reached; }
double Loader::loss_weight() const { return state_->loss_weight; }

void Loader::seek(const LoaderPosition& position) {
  state_->move_sampler(position);
  state_->next_loop = state_->reached = position;
}

Loader::Iterator::Iterator(std::shared_ptr<State> state) : state_(std::move(state)) {
  state_->move_sampler(state_->next_loop);
  sampler_ = state_->sampler;
  if (state_->dataset.prefetch()) ahead_ = std::make_shared<Ahead>();
  if (sampler_->steps() == 0) state_->next_loop = state_->reached = start_of_next_epoch(*sampler_);
}

data::Batch& Loader::Iterator::operator*() const {
  if (!batch_) {
    const Span span(Activity::Data, "load");
    const at::IntArrayRef indices = sampler_->indices(step_);
    batch_ = ahead_ ? ahead_->take(state_->dataset, *sampler_, step_)
                    : state_->dataset.batch(indices, sampler_->key(step_));
    state_->loss_weight = static_cast<double>(indices.size()) * state_->ranks / sampler_->global_count(step_);
    state_->reached = sampler_->position(step_ + 1);
    if (state_->ranks > 1)
      latest_mark = mark_ = std::make_shared<BatchMark>(BatchMark{state_->dataset.size(), step_});
  }
  return *batch_;
}

Loader::Iterator& Loader::Iterator::operator++() {
  if (step_++ == 0) state_->next_loop = start_of_next_epoch(*sampler_);
  state_->reached = step_ < sampler_->steps() ? sampler_->position(step_) : start_of_next_epoch(*sampler_);
  batch_.reset();
  return *this;
}

}  // namespace lockstep
