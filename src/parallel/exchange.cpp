#include "parallel/exchange.h"

#include <ATen/ATen.h>

#include <ranges>

#include "replay/pause.h"

namespace lockstep::parallel {
namespace {

// The CPU if no flat is on a GPU.
at::Device gpu_of(const std::vector<std::vector<Flat*>>& units) {
  for (const Flat* flat : units | std::views::join) {
    if (!flat->shard.is_cpu()) return flat->shard.device();
  }
  return at::kCPU;
}

}  // namespace

Exchange::Exchange(const Group& group, std::vector<std::vector<Flat*>> units)
    : group_(group),
      device_(gpu_of(units)),
      overlap_(group.host_count() > 1 || !device_.is_cpu()),
      gathers_(overlap_ ? group.split(0) : group),
      reductions_(overlap_ && device_.is_cpu() ? group.split(0) : gathers_),
      units_(std::move(units)),
      backward_gathers_(units_.size()) {
  for (size_t unit = 0; unit < units_.size(); ++unit) jobs_.push_back({unit});
  for (size_t unit = units_.size(); unit-- > 0;) {
    backward_gathers_[unit] = std::ssize(jobs_);
    jobs_.push_back({unit});
    for (Flat* flat : units_[unit]) {
      reductions_of_[flat] = std::ssize(jobs_);
      jobs_.push_back({.reduced = flat});
    }
  }

  // Each dtype and device has one, as large as its largest flat.
  std::vector<const Flat*> largest;
  for (const Job& job : jobs_) {
    if (job.reduced == nullptr) continue;
    const auto same_kind = std::ranges::find_if(largest, [&](const Flat* flat) {
      return flat->shard.options().type_equal(job.reduced->shard.options());
    });
    if (same_kind == largest.end()) {
      largest.push_back(job.reduced);
    } else if (job.reduced->whole_size() > (*same_kind)->whole_size()) {
      *same_kind = job.reduced;
    }
  }
  for (const Flat* flat : largest)
    stagings_.push_back(addressable_zeros(group_, flat->whole_size(), flat->shard.options()));
}

std::vector<at::Tensor> Exchange::gather(size_t unit, bool in_backward) {
  if (std::ranges::all_of(units_[unit], &Flat::in_place)) return std::vector<at::Tensor>(units_[unit].size());
  const replay::Pause pause;
  const int64_t job = in_backward ? backward_gathers_[unit] : static_cast<int64_t>(unit);
  await_turn(job);
  return run_gather(job);
}

void Exchange::reduce(Flat& flat) {
  std::exchange(reducing_, {}).wait();  // it reads the staging
  const at::Tensor staging = staging_for(flat);
  flat.move_gradients(staging);
  const replay::Pause pause;
  await_turn(reductions_of_.at(&flat));
  start_reduce(flat, staging);
}

void Exchange::settle() {
  const replay::Pause pause;
  await_turn(std::ssize(jobs_));
  reducing_.wait();
  if (ahead_) ahead_->work.wait();
  reset();
}

void Exchange::reset() {
  if (last_gather_ >= 0) jobs_[last_gather_].next = -1;
  last_gather_ = -1;
  ahead_.reset();
}

void Exchange::await_turn(int64_t job) {
  while (true) {
    int64_t chosen = job;
    group_.all_reduce(at::from_blob(&chosen, {1}, at::kLong), ReduceOp::Min);
    if (chosen == job) return;
    if (Flat* flat = jobs_[chosen].reduced) {
      start_reduce(*flat, flat->shard.new_zeros({flat->whole_size()}));
    } else {
      run_gather(chosen);
    }
  }
}

// Every rank sees the same jobs, so all guess alike which comes next.
std::vector<at::Tensor> Exchange::run_gather(int64_t job) {
  const size_t unit = jobs_[job].unit;
  if (last_gather_ >= 0) jobs_[last_gather_].next = job;
  last_gather_ = job;
  Gathering gathering = ahead_ && ahead_->unit == unit ? std::move(*ahead_) : start_gather(unit);
  ahead_.reset();
  if (overlap_ && jobs_[job].next >= 0) ahead_ = start_gather(jobs_[jobs_[job].next].unit);
  gathering.work.wait();
  return std::move(gathering.wholes);
}

Exchange::Gathering Exchange::start_gather(size_t unit) const {
  std::vector<at::Tensor> shards, wholes;
  for (const Flat* flat : units_[unit]) {
    shards.push_back(flat->shard);
    wholes.push_back(flat->in_place() ? at::Tensor() : flat->shard.new_empty({flat->whole_size()}));
  }
  return {unit, wholes, start(gathers_, [group = gathers_, shards, wholes] {
            for (size_t i = 0; i < shards.size(); ++i) {
              if (wholes[i].defined()) group.all_gather(wholes[i], shards[i]);
            }
          })};
}

void Exchange::start_reduce(Flat& flat, const at::Tensor& gradients) {
  if (flat.bucket == nullptr)
    throw InputError("parameter " + flat.members[0].name +
                     " was unfrozen during a step, or on some ranks only");
  reducing_.wait();  // it may be for the same sums, and on another stream
  const bool add = std::exchange(flat.has_sums, true);
  reducing_ = start(reductions_, [group = reductions_, sums = flat.bucket->gradients, gradients, add] {
    if (add) gradients.chunk(group.size())[group.rank()].add_(sums);
    group.reduce_scatter(sums, gradients);
  });
}

Work Exchange::start(const Group& group, const std::function<void()>& collectives) const {
  return overlap_ ? group.async(collectives, device_) : (collectives(), Work());
}

at::Tensor Exchange::staging_for(const Flat& flat) {
  const auto fits = [&](const at::Tensor& staging) {
    return staging.options().type_equal(flat.shard.options());
  };
  return std::ranges::find_if(stagings_, fits)->narrow(0, 0, flat.whole_size());
}

}  // namespace lockstep::parallel
