#pragma once

// How a collective is timed. The Open MPI peer in bench/ uses this too, so both sides are measured alike.

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <span>

#include "lockstep/group.h"

namespace lockstep::cli {

/// One operation on float32 tensors, of which the larger has `bytes`, or else one element a rank. The root is
/// 0. In send-recv, ranks 0 and 1 play ping-pong, and the time is that of one way.
class Measurement {
 public:
  using Call = std::function<void()>;

  Measurement(const Group& world, std::string name, int64_t bytes, bool is_shared)
      : world(world), operation(std::move(name)), bytes(bytes) {
    const bool gathers = operation.ends_with("gather"), scatters = operation.ends_with("scatter");
    parts_ = gathers || scatters || operation == "all-to-all" ? world.size() : 1;
    part = std::max<int64_t>(1, bytes / 4 / parts_);
    const auto zeros = [&](int64_t count) {
      return is_shared ? world.shared_zeros({count}) : at::zeros({count});
    };
    input = zeros(gathers ? part : part * parts_);
    output = zeros(parts_ == 1 ? 0 : scatters ? part : part * parts_);
  }

  /// Lockstep's way to do it.
  Call call() const {
    if (operation == "barrier") return [this] { world.barrier(); };
    if (operation == "broadcast") return [this] { world.broadcast(input); };
    if (operation == "reduce") return [this] { world.reduce(input); };
    if (operation == "all-reduce") return [this] { world.all_reduce(input); };
    if (operation == "gather") return [this, parts = output.chunk(parts_)] { world.gather(parts, input); };
    if (operation == "scatter") return [this, parts = input.chunk(parts_)] { world.scatter(output, parts); };
    if (operation == "all-gather") return [this] { world.all_gather(output, input); };
    if (operation == "reduce-scatter") return [this] { world.reduce_scatter(output, input); };
    if (operation == "all-to-all") return [this] { world.all_to_all(output, input); };
    if (operation != "send-recv") throw InputError("there is no operation " + operation);
    return [this, rank = world.rank()] {
      if (rank == 0) world.send(input, 1);
      if (rank <= 1) world.recv(input, 1 - rank);
      if (rank == 1) world.send(input, 0);
    };
  }

  /// The median, over calls, of the slowest rank's time, less that of reading the clock. Each call follows a
  /// barrier, and gets input that its rank has just written, as gradients are.
  double micros(const Call& call, const Call& barrier, double seconds = 0.1) const {
    using Clock = std::chrono::steady_clock;
    const auto run = [&](const Call& timed, int64_t calls) {
      const at::Tensor times = at::empty({calls}, at::kDouble);
      const std::span values(input.data_ptr<float>(), input.numel());
      for (double& time : std::span(times.data_ptr<double>(), calls)) {
        if (&timed == &call) std::ranges::fill(values, 1.0F);
        barrier();
        const auto start = Clock::now();
        timed();
        time = std::chrono::duration<double, std::micro>(Clock::now() - start).count();
      }
      world.all_reduce(times, ReduceOp::Max);
      return times.median().item<double>();
    };
    const double clock_reading = run([] {}, 31);
    const double time = run(call, std::clamp<int64_t>(1e6 * seconds / run(call, 3), 5, 5000));
    return std::max(time - clock_reading, 1e-3) / (operation == "send-recv" ? 2 : 1);
  }

  /// What each rank's link must carry in the best algorithm, over the time, as NCCL's benchmarks define it.
  double bus_gb_per_s(double micros) const {
    const double others = (world.size() - 1.0) / world.size();
    const double factor = operation == "all-reduce" ? 2 * others : parts_ > 1 ? others : 1;
    return operation == "barrier" ? 0 : factor * 4 * part * parts_ / micros / 1e3;
  }

  std::string json(std::string_view backend, double micros) const {
    return fmt::format(R"({{"backend": "{}", "operation": "{}", "ranks": {}, "bytes": {}, "us": {:.3f}, )"
                       R"("bus_gb_per_s": {:.3f}}})",
                       backend, operation, world.size(), bytes, micros, bus_gb_per_s(micros));
  }

  const Group world;
  const std::string operation;
  const int64_t bytes;
  /// The elements that go from one rank to another.
  int64_t part;
  at::Tensor input;
  at::Tensor output;

 private:
  int64_t parts_;
};

}  // namespace lockstep::cli
