// `lockstep bench` for collectives and messages.

#include "collective_timing.h"
#include "commands.h"
#include "lockstep/spawn.h"

namespace lockstep::cli {
namespace {

void measure(const Group& world, const BenchCollectiveFlags& flags, int64_t bytes) {
  const Measurement measurement(world, flags.operation, bytes, flags.shared);
  const double micros = measurement.micros(measurement.call(), [&] { world.barrier(); });
  if (world.rank() != 0) return;
  if (flags.json) return fmt::print("{}\n", measurement.json("lockstep", micros));
  fmt::print("{:>12} {:>14.3f} {:>10.3f}\n", bytes, micros, measurement.bus_gb_per_s(micros));
}

}  // namespace

void bench_collective(const BenchCollectiveFlags& flags) {
  spawn(flags.nproc, [&](const Group& world) {
    if (world.rank() == 0 && !flags.json)
      fmt::print("{:>12} {:>14} {:>10}\n", "bytes", "microseconds", "bus GB/s");
    if (flags.operation == "barrier") return measure(world, flags, 0);
    for (const int64_t bytes : flags.bytes) measure(world, flags, bytes);
  });
}

}  // namespace lockstep::cli
