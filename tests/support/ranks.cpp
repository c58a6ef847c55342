#include "ranks.h"

#include <ATen/Parallel.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

namespace lockstep::testing {
namespace {

// OpenMP's threads do not survive a fork, so the test process must never start them.
const bool kSingleThreaded = (at::set_num_threads(1), true);

constexpr unsigned kLimitSeconds = 240;

std::string host_of(int rank, Path path) {
  if (path == Path::SharedMemory) return "";
  return std::to_string(path == Path::Gloo ? rank : int{rank % 3 == 1});
}

[[noreturn]] void be_rank(int rank, int size, const std::string& store_file,
                          const std::function<void(const Group&)>& body, const RankOptions& options) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(kLimitSeconds);
  try {
    SCOPED_TRACE("rank " + std::to_string(rank) + " of " + std::to_string(size));
    GroupOptions group = options.group;
    group.address = "127.0.0.1";
    group.host_label = host_of(rank, options.path);
    body(Group(c10::make_intrusive<c10d::FileStore>(store_file, -1), rank, size, group));
  } catch (const std::exception& error) {
    ADD_FAILURE() << "rank " << rank << " threw: " << error.what();
  }
  std::fflush(nullptr);
  _exit(::testing::Test::HasFailure() ? 1 : 0);
}

}  // namespace

void run_ranks(int size, const std::function<void(const Group&)>& body, const RankOptions& options) {
  std::string folder = std::filesystem::temp_directory_path() / "lockstep-test-XXXXXX";
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  std::fflush(nullptr);
  std::vector<pid_t> pids(size);
  for (int rank = 0; rank < size; ++rank) {
    pids[rank] = fork();
    ASSERT_GE(pids[rank], 0);
    if (pids[rank] == 0) be_rank(rank, size, folder + "/store", body, options);
  }
  int status = 0;
  for (int rank = 0; rank < size; ++rank) {
    if (rank == options.victim) continue;
    waitpid(pids[rank], &status, 0);
    EXPECT_EQ(status, 0) << "wait status of rank " << rank << " of " << size;
  }
  if (options.victim >= 0) {
    const pid_t victim = pids[options.victim];
    waitpid(victim, &status, WUNTRACED);
    EXPECT_FALSE(WIFEXITED(status)) << "the fault never fired";
    if (WIFSTOPPED(status)) {
      kill(victim, SIGKILL);
      waitpid(victim, &status, 0);
    }
  }
  std::filesystem::remove_all(folder);
}

std::string error_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const std::exception& error) {
    return error.what();
  }
  ADD_FAILURE() << "no error was thrown";
  return "";
}

}  // namespace lockstep::testing
