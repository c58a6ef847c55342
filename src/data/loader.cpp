// The standard fixes the output of its random engines but not of its distributions or of std::shuffle, so the
// orders are drawn from the engine directly: hosts with different C++ libraries must agree on them.

#include "lockstep/loader.h"

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>

#include <numeric>
#include <random>

#include "lockstep/agreement.h"

namespace lockstep {
namespace {

constexpr int64_t kMostBatchSize = INT32_MAX;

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

}  // namespace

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
  options_.seed = options_.seed.value_or(at::detail::getDefaultCPUGenerator().current_seed());
  group.broadcast(at::from_blob(&*options_.seed, {1}, at::kLong));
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

void DistributedSampler::set_epoch(int64_t epoch) {
  if (epoch < 0) throw InputError(fmt::format("there is no epoch {}", epoch));
  if (epoch == epoch_) return;
  const uint64_t seed = seed_of_epoch(*options_.seed, epoch);
  order_ = options_.order ? options_.order(seed) : options_.shuffle ? shuffled(size_, seed) : in_order(size_);
  epoch_ = epoch;
}

int64_t DistributedSampler::steps() const {
  return (std::ssize(order_) + (options_.drop_last ? 0 : global_batch() - 1)) / global_batch();
}

int64_t DistributedSampler::global_count(int64_t step) const {
  if (step < 0 || step >= steps())
    throw InputError(fmt::format("there is no step {} in an epoch of {}", step, steps()));
  return std::min(global_batch(), std::ssize(order_) - step * global_batch());
}

at::IntArrayRef DistributedSampler::indices(int64_t step) const {
  const int64_t count = global_count(step);
  const auto start_of = [&](int64_t rank) {
    return rank * (count / ranks_) + std::min(rank, count % ranks_);
  };
  return at::IntArrayRef(order_).slice(step * global_batch() + start_of(rank_),
                                       start_of(rank_ + 1) - start_of(rank_));
}

struct Loader::State {
  data::Dataset dataset;
  int ranks;
  std::shared_ptr<DistributedSampler> sampler;
  int64_t next_epoch = 0;
  double loss_weight = 1;
};

Loader::Loader(const Group& group, data::Dataset dataset, SamplerOptions options) {
  auto sampler = std::make_shared<DistributedSampler>(group, dataset.size(), std::move(options));
  state_ = std::make_shared<State>(State{std::move(dataset), group.size(), std::move(sampler)});
}

int64_t Loader::size() const { return state_->sampler->steps(); }
int64_t Loader::epoch() const { return state_->next_epoch; }
void Loader::set_epoch(int64_t epoch) { state_->next_epoch = epoch; }
double Loader::loss_weight() const { return state_->loss_weight; }

Loader::Iterator::Iterator(std::shared_ptr<State> state) : state_(std::move(state)) {
  auto& sampler = state_->sampler;
  // A loop that is still under way keeps its order.
  if (sampler.use_count() > 1) sampler = std::make_shared<DistributedSampler>(*sampler);
  sampler->set_epoch(state_->next_epoch);
  sampler_ = sampler;
}

data::Batch& Loader::Iterator::operator*() const {
  if (!batch_) {
    const at::IntArrayRef indices = sampler_->indices(step_);
    batch_ = state_->dataset.batch(indices);
    state_->loss_weight = static_cast<double>(indices.size()) * state_->ranks / sampler_->global_count(step_);
  }
  return *batch_;
}

Loader::Iterator& Loader::Iterator::operator++() {
  if (step_++ == 0) state_->next_epoch = sampler_->epoch() + 1;
  batch_.reset();
  return *this;
}

}  // namespace lockstep
