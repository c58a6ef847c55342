// A worker that reports, as lines of JSON, what it finds. Usage: launch_probe MODE [RANKS_TO_SPAWN]

#include <fmt/format.h>
#include <torch/torch.h>
#include <unistd.h>

#include <thread>

#include "lockstep/init.h"
#include "lockstep/spawn.h"
#include "lockstep/stop.h"

namespace {

using namespace std::chrono_literals;

void report(const lockstep::Group& world, std::string_view more = "") {
  const auto total = torch::tensor(world.rank() + 1);
  world.all_reduce(total);
  const auto job = lockstep::current_job();
  fmt::print(R"({{"launcher": "{}", "rank": {}, "size": {}, "local_rank": {}, "hosts": {}, "total": {}, )"
             R"("threads": {}, "pid": {}, "terminal": {}{}}})"
             "\n",
             job.launcher, world.rank(), world.size(), job.local_rank, world.host_count(), total.item<int>(),
             at::get_num_threads(), getpid(), isatty(STDOUT_FILENO), more);
  std::fflush(stdout);
}

void act(const std::string& mode, const lockstep::Group& world) {
  if (mode == "train") {
    const lockstep::StopSignal stop;
    report(world);
    int step = 0, signal = 0;
    for (; (signal = stop.agreed(world)) == 0; ++step) std::this_thread::sleep_for(1ms * (world.rank() + 1));
    std::this_thread::sleep_for(200ms);  // Saving takes time.
    report(world, fmt::format(R"(, "step": {}, "signal": {})", step, signal));
    return;
  }
  report(world);
  if (mode == "twice") report(lockstep::init());
  if (mode == "crash-once" && lockstep::current_job().restarts == 0) {
    world.barrier();
    if (world.rank() == 1) _exit(1);
  }
  while (mode == "forever") world.barrier();
  world.barrier();
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string mode = argv[1];
  if (argc > 2) {
    lockstep::spawn(std::stoi(argv[2]), [&](const lockstep::Group& world) { act(mode, world); });
  } else {
    act(mode, lockstep::init({.timeout = mode == "impatient" ? 3s : 90s}));
  }
} catch (const lockstep::Error& error) {
  fmt::print(stderr, "error: {}\n", error.what());
  return 1;
}
